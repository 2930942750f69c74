//! The CPU back end as a variant's library, for the tests to install.

pub use kiln_cpu::*;
