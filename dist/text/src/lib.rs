//! Text to tokens and back, as a GGUF file describes it.
//!
//! A [`Prompter`] renders a [`Conversation`] with the file's chat [`Template`] and encodes them with its
//! [`Tokenizer`]. A [`Decoder`] turns the tokens that the model answers with into a stream of text,
//! reasoning and calls of tools.

mod alphabet;
mod calls;
mod conversation;
mod decoder;
mod encoder;
mod finder;
mod grammar;
mod lexicon;
mod merge;
mod preamble;
mod prompter;
mod split;
mod template;
mod tokenizer;
mod vocabulary;

pub use conversation::{Call, Conversation, Declaration, Function, Message, Role, Tool};
pub use decoder::{Decoder, Delta};
pub use grammar::Form;
pub use prompter::{Abilities, Prompter};
pub use template::Template;
pub use tokenizer::Tokenizer;
