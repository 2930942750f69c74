//! Text to tokens and back, as a GGUF file describes it.
//!
//! A [`Prompter`] renders messages with the file's chat [`Template`] and encodes them with its
//! [`Tokenizer`]. A [`Decoder`] turns the tokens that the model answers with into a stream of text.

mod alphabet;
mod decoder;
mod encoder;
mod finder;
mod lexicon;
mod merge;
mod prompter;
mod split;
mod template;
mod tokenizer;
mod vocabulary;

pub use decoder::{Decoder, Delta};
pub use prompter::Prompter;
pub use template::{Message, Role, Template};
pub use tokenizer::Tokenizer;
