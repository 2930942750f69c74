//! The reader, on files that are whole, split, cut, mistaken and damaged, and the decoders.

mod bad_input;
mod checkpoints;
mod decoders;
mod files;
mod properties;
mod support;
