//! Holds each kernel against the limits of its architecture, so that none can fail to launch.

use anyhow::{Context, Result, ensure};
use kiln_cubin::{Limits, Shape};
use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::compile::{Compiled, Resources};
use crate::target::Architecture;

/// What one block of a kernel needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub name: String,
    pub threads: u32,
    /// Of each thread.
    pub registers: u32,
    /// Static plus dynamic.
    pub shared_bytes: u32,
    pub spill_bytes: u32,
}

/// What every card that may get a variant for `architecture` allows.
pub fn limits(architecture: Architecture) -> Result<Limits> {
    Limits::of_variant(architecture.0)
        .with_context(|| format!("the limits of {architecture} are unknown: add them to kernels/cubin/src/limits.rs"))
}

/// The kernels of a module, unless one exceeds `limits`.
pub fn audit(cache: &Cache, module: &Compiled, limits: Limits) -> Result<Vec<Usage>> {
    let kernels = kiln_cubin::kernels(&cache.load(&module.cubin)?)?;
    let check = |(name, resources): (&String, &Resources)| {
        let declared = kernels.iter().find(|kernel| kernel.name == *name);
        let shape = declared.with_context(|| format!("kernel {name} has no shape: define it with KERNEL"))?.shape;
        usage(name, shape, *resources, limits)
    };
    ensure!(module.resources.len() >= kernels.len(), "ptxas did not report on every kernel");
    module.resources.iter().map(check).collect()
}

fn usage(name: &str, shape: Shape, resources: Resources, limits: Limits) -> Result<Usage> {
    let Resources { registers, static_shared_bytes, spill_bytes } = resources;
    let (threads, shared_bytes) = (shape.threads, static_shared_bytes.saturating_add(shape.shared_bytes));
    let shared = format!("bytes of shared memory ({static_shared_bytes} static, {} dynamic)", shape.shared_bytes);
    let allocated = Limits::registers_taken(registers, threads);
    for (figure, what, limit) in [
        (shared_bytes, shared.as_str(), limits.shared_bytes),
        (threads, "threads a block", Limits::THREADS_PER_BLOCK),
        (registers, "registers a thread", Limits::REGISTERS_PER_THREAD),
        (allocated, "registers a block", limits.registers_per_block),
    ] {
        ensure!(figure <= limit, "kernel {name} needs {figure} {what}, and the limit is {limit}");
    }
    Ok(Usage { name: name.into(), threads, registers, shared_bytes, spill_bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_sm_50(threads: u32, registers: u32, static_shared_bytes: u32, shared_bytes: u32) -> Result<(), String> {
        let shape = Shape { threads, shared_bytes, rows: 1, tokens: 1, overlaps: false };
        let resources = Resources { registers, static_shared_bytes, spill_bytes: 0 };
        usage("k", shape, resources, limits(Architecture(50)).unwrap()).map(drop).map_err(|error| error.to_string())
    }

    #[test]
    fn each_limit_holds_to_the_last_unit() {
        assert_eq!(on_sm_50(1024, 64, 1024, 48_128), Ok(()));
        assert_eq!(
            on_sm_50(1024, 64, 1025, 48_128).unwrap_err(),
            "kernel k needs 49153 bytes of shared memory (1025 static, 48128 dynamic), and the limit is 49152"
        );
        assert!(on_sm_50(1025, 8, 0, 0).unwrap_err().contains("1025 threads"));
        assert!(on_sm_50(1024, 65, 0, 0).unwrap_err().contains("73728 registers a block"));
    }
}
