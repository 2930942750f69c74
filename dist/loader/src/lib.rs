//! Picks the right variant of Kiln for the machine at hand, tests it there, and runs a model on it.
//!
//! Drivers and variants are loaded only in worker processes, which are copies of the running program. A driver that
//! hangs, or a kernel that faults, costs a worker: the [`Engine`] says so in a [`Notice`], and goes on with the next
//! variant from the same token. A model that is too large for one card is split over several and the CPU.
//! [`Loader::examine`] shows the decision for every device without a model.
//!
//! ```no_run
#![doc = include_str!("../examples/embed.rs")]
//! ```

mod cpu;
mod device;
mod discovery;
mod engine;
mod failure;
mod fleet;
mod flight;
mod install;
mod job;
mod link;
mod loader;
mod model;
mod notice;
mod os;
mod passes;
mod placement;
mod probe;
mod protocol;
mod race;
mod report;
mod requests;
mod select;
mod self_test;
mod settings;
mod shapes;
mod worker;

pub use device::Rejection;
pub use engine::Engine;
pub use install::Install;
pub use job::{Client, Event, Finish, Grammar, Job, JobId, Order};
pub use kiln_sampling::Sampling;
pub use loader::{Loader, Options};
pub use notice::{Notice, Problem};
#[cfg(windows)]
pub use os::launcher;
pub use placement::{Duty, Summary};
pub use report::{Choice, CpuReport, DriverReport, GpuReport, Report};
pub use requests::{Generation, Speed, Workload};
pub use settings::home;
pub use worker::become_worker_if_asked;
