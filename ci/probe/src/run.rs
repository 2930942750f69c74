//! Runs one build of the kernel on a simulated card of its architecture.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kiln_cubin::Limits;
use kiln_ptx::{FaultKind, Gpu, Hardware, Launch, Module};
use serde::Deserialize;

use crate::judge::{Finding, Verdict};
use crate::launch::{Argument, LaunchFile};

/// Enough that a grid whose blocks wait for each other fits, as it would on a small real card.
const MULTIPROCESSORS: u32 = 16;

#[derive(Deserialize)]
pub struct Build {
    pub ptx: PathBuf,
    /// How many registers a thread of each kernel has.
    pub registers: BTreeMap<String, u32>,
}

/// Each output's bytes, or what is wrong with the build. An error is a mistake in the launch file.
pub fn run(file: &LaunchFile, build: &Build) -> Result<Result<Vec<Vec<u8>>, Finding>> {
    let failed = |verdict, detail: String| Ok(Err(Finding { verdict, detail }));
    let mut gpu = Gpu::new(Hardware { multiprocessors: MULTIPROCESSORS, shared_bytes: 0, threads: 1 });
    let module = match Module::load(fs::read_to_string(&build.ptx)?, &mut gpu.memory) {
        Ok(module) => module,
        Err(error) => return failed(Verdict::Fault, format!("the simulator cannot read it: {error:#}")),
    };
    let name = find_kernel(&file.kernel, module.kernel_names().collect())?;
    let kernel = match module.kernel(name) {
        Ok(kernel) => kernel,
        Err(error) => return failed(Verdict::Fault, format!("{error:#}")),
    };
    let limits = Limits::of_card(module.target.architecture);
    let limits = limits.with_context(|| format!("the limits of {} are unknown", module.target))?;
    gpu.hardware.shared_bytes = limits.shared_bytes;

    let (mut arguments, mut outputs) = (Vec::new(), Vec::new());
    for (number, argument) in (1..).zip(&file.arguments) {
        let mut allocate = |bytes: usize| gpu.memory.allocate(bytes as u64, &format!("argument {number}"));
        let address = match argument {
            Argument::Scalar(bytes) => {
                arguments.push(bytes.clone());
                continue;
            }
            Argument::Input(bytes) => allocate(bytes.len()).and_then(|at| gpu.memory.write(at, bytes).map(|()| at))?,
            Argument::Output(output) => {
                let address = allocate(output.bytes)?;
                gpu.memory.fill(address, 0, output.bytes as u64)?;
                outputs.push((address, output.bytes as u64));
                address
            }
        };
        arguments.push(address.to_le_bytes().into());
    }
    let (taken, given) = (Vec::from_iter(kernel.parameter_sizes()), Vec::from_iter(arguments.iter().map(Vec::len)));
    ensure!(taken == given, "the kernel's parameters have {taken:?} bytes, but the arguments have {given:?}");

    let launch = Launch {
        kernel: &kernel,
        grid: file.grid,
        block: file.block,
        shared_bytes: file.shared_bytes,
        opted_in_bytes: Some(file.shared_bytes),
        arguments: &arguments,
        dependent: false,
        distortion: None,
    };
    if let Err(fault) = launch.check(gpu.hardware) {
        return failed(Verdict::OverLimit, fault.message);
    }
    let (registers, limit) =
        (Limits::registers_taken(build.registers[name], file.block.iter().product()), limits.registers_per_block);
    if registers > limit {
        return failed(Verdict::OverLimit, format!("a block needs {registers} registers, where the limit is {limit}"));
    }
    match gpu.launch(&launch) {
        Err(fault) if fault.kind == FaultKind::OverLimit => failed(Verdict::OverLimit, fault.message),
        Err(fault) => failed(Verdict::Fault, fault.message),
        Ok(()) => outputs
            .into_iter()
            .map(|(at, bytes)| Ok(gpu.memory.read(at, bytes)?.to_vec()))
            .collect::<Result<_>>()
            .map(Ok),
    }
}

/// The kernel of that name, or the only one whose mangled name holds it.
fn find_kernel<'a>(wanted: &str, mut names: Vec<&'a str>) -> Result<&'a str> {
    names.sort_unstable();
    let mangled: String = wanted.split("::").map(|part| format!("{}{part}", part.len())).collect();
    let holds = |name: &&str| name.starts_with("_Z") && name.contains(&mangled);
    match (names.iter().find(|name| **name == wanted), &Vec::from_iter(names.iter().copied().filter(holds))[..]) {
        (Some(name), _) | (None, [name]) => Ok(name),
        _ => bail!("`{wanted}` must name one of the source's kernels: {}", names.join(", ")),
    }
}
