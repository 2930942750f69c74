//! A GPU that executes PTX on the CPU and is stricter than hardware.
//!
//! A [`Module`]'s text is parsed by `syntax`. On its first use a [`Kernel`] is flattened into one list of
//! instructions (`flatten`), given a compact register file (`allocate`) and turned into closures that each work on a
//! whole warp (`decode`). `run` schedules lanes, warps and blocks, and `memory` checks every access.

mod allocate;
mod decode;
mod fault;
mod flatten;
mod memory;
mod module;
mod run;
mod simd;
mod source;
mod syntax;

pub use fault::{Fault, FaultKind};
pub use memory::Memory;
pub use module::{Kernel, Module, Target};
pub use run::{Gpu, Hardware, Launch};
