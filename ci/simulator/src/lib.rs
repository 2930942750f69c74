//! A stand-in for NVIDIA's driver library. It plays the machine in `KILN_SIM_MACHINE`, and for each cubin executes the
//! PTX that it was assembled from, found by its hash in `KILN_SIM_PTX`. See `docs/simulator.md`.

mod api;
mod card;
mod driver;
mod image;
mod status;
mod work;
