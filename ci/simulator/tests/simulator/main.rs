//! The simulator against a real card, against faulty kernels, and as a driver.

mod conformance;
mod cuda;
mod machines;
mod strictness;
