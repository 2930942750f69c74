//! Drives `kiln serve` from outside, as its clients do.

mod server;
pub mod soak;
pub mod throughput;

pub use server::{Reply, Server};
