//! The part of the engine that every back end shares.
//!
//! A model family turns a GGUF into a [`Plan`]. A back end is an [`Executor`] of plans, and an [`Engine`] around it
//! checks and splits batches. The [`reference`] executor defines what is right, and [`check`] holds any back end
//! against it on [`seeded`] models.

pub mod check;
mod chunk;
mod engine;
mod family;
pub mod plan;
mod progress;
pub mod reference;
pub mod seeded;
mod top;

pub use chunk::{Capacity, Chunk, Rows};
pub use engine::{Engine, Executor, Load, Outline};
pub use family::Family;
pub use plan::Plan;
pub use progress::Progress;
pub use top::select_top;
