//! The loader as users meet it: in an installed `kiln`, on simulated machines.
//!
//! Run `cargo xtask dist`, then these with `--ignored`. They install from `target/dist`, unless `KILN` names an
//! installed program. Those of `targets` also need the stage `other_targets` of .ci/run, or a release in
//! `KILN_OTHER_TARGETS`.

mod faults;
mod libraries;
mod machines;
mod processes;
mod serving;
mod split;
mod targets;
mod world;
