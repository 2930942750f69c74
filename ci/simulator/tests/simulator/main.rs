//! The simulator against a real H100, against faulty kernels, and as a driver.

mod conformance;
mod cuda;
mod machines;
mod strictness;
