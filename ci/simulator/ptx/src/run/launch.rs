//! The GPU as its driver sees it: memory, limits, and launches one after another.

use std::sync::Mutex;

use kiln_cubin::Limits;

use super::grid::{Grid, Roster};
use super::volume;
use crate::fault::{Fault, FaultKind};
use crate::memory::Memory;
use crate::module::Kernel;

const MOST_THREADS: u64 = Limits::THREADS_PER_BLOCK as u64;
const PLAIN_SHARED_BYTES: u64 = Limits::DEFAULT_SHARED_BYTES as u64;
const LOCAL_BYTES: u64 = Limits::LOCAL_BYTES_PER_THREAD as u64;
/// A multiprocessor of any architecture holds this many blocks and threads.
const RESIDENT_BLOCKS: u64 = 16;
const RESIDENT_THREADS: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Hardware {
    pub multiprocessors: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: u32,
    /// How many of the host's threads may work on a launch.
    pub threads: usize,
}

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Dynamic shared memory, and how much of it the kernel has opted in to.
    pub shared_bytes: u32,
    pub opted_in_bytes: Option<u32>,
    /// Each parameter's bytes.
    pub arguments: &'a [Vec<u8>],
    /// Whether it may begin while the launch before it still runs.
    pub dependent: bool,
    /// Plays a broken card: changes each word stored to global memory that looks like an everyday float.
    pub distortion: Option<fn(f32) -> f32>,
}

impl Launch<'_> {
    /// Refuses what a real driver would.
    pub fn check(&self, hardware: Hardware) -> Result<(), Fault> {
        let Self { kernel, grid, block, .. } = *self;
        let within = |extent: [u32; 3], limit: [u32; 3]| (0..3).all(|axis| (1..=limit[axis]).contains(&extent[axis]));
        let most_threads = kernel.most_threads.unwrap_or(MOST_THREADS).min(MOST_THREADS);
        let (fixed, dynamic) = (kernel.static_shared_bytes(), u64::from(self.shared_bytes));
        let allowed = self.opted_in_bytes.map_or(PLAIN_SHARED_BYTES.saturating_sub(fixed), u64::from);
        let excess = if !within(grid, Limits::GRID) {
            format!("a grid of {grid:?}, where the limit is {:?}", Limits::GRID)
        } else if !within(block, Limits::BLOCK) || volume(block) > most_threads {
            format!("a block of {block:?}, where the limit is {:?} and {most_threads} threads", Limits::BLOCK)
        } else if fixed > PLAIN_SHARED_BYTES {
            format!("{fixed} bytes of static shared memory, where the limit is {PLAIN_SHARED_BYTES}")
        } else if let total = fixed + dynamic.max(allowed)
            && total > hardware.shared_bytes.into()
        {
            format!("{total} bytes of shared memory, where the limit is {}", hardware.shared_bytes)
        } else if dynamic > allowed {
            format!("{dynamic} bytes of dynamic shared memory, where it has opted in to {allowed}")
        } else if kernel.local_bytes > LOCAL_BYTES {
            format!("{} bytes of local memory for each thread, where the limit is {LOCAL_BYTES}", kernel.local_bytes)
        } else if !kernel.parameter_sizes().eq(self.arguments.iter().map(Vec::len)) {
            format!("arguments that do not have its parameters' sizes, {:?}", Vec::from_iter(kernel.parameter_sizes()))
        } else {
            return Ok(());
        };
        Err(Fault {
            kind: FaultKind::OverLimit,
            message: format!("kernel `{}` is launched with {excess}", kernel.name),
        })
    }

    /// How many blocks are sure to be resident at once. Blocks that wait for more than these may wait for ever.
    pub fn resident_blocks(&self, hardware: Hardware) -> u64 {
        let shared = self.kernel.static_shared_bytes() + u64::from(self.shared_bytes);
        let by_shared = u64::from(hardware.shared_bytes) / shared.max(1);
        let each = by_shared.min(RESIDENT_THREADS / volume(self.block).next_multiple_of(32)).min(RESIDENT_BLOCKS);
        each * u64::from(hardware.multiprocessors)
    }
}

pub struct Gpu {
    pub memory: Memory,
    pub hardware: Hardware,
    next_serial: u32,
    /// The launches that a dependent launch would overlap, by first serial number.
    unfinished: Vec<(u32, String)>,
}

impl Gpu {
    pub fn new(hardware: Hardware) -> Self {
        Self { memory: Memory::default(), hardware, next_serial: 1, unfinished: Vec::new() }
    }

    /// Runs a launch to its end. A dependent launch is checked as though it had begun as early as it may.
    pub fn launch(&mut self, launch: &Launch) -> Result<(), Fault> {
        launch.check(self.hardware)?;
        if !launch.dependent {
            self.synchronise();
        }
        let mut parameters = Vec::new();
        for (parameter, argument) in launch.kernel.parameters.iter().zip(launch.arguments) {
            parameters.resize(parameter.start as usize, 0);
            parameters.extend(argument);
        }
        let first_serial = self.next_serial;
        let blocks = u32::try_from(volume(launch.grid)).ok();
        self.next_serial = blocks.and_then(|blocks| first_serial.checked_add(blocks)).ok_or_else(|| Fault {
            kind: FaultKind::OverLimit,
            message: "the simulator runs at most 2^32 blocks".to_owned(),
        })?;
        let grid = Grid {
            launch,
            memory: &self.memory,
            parameters,
            multiprocessors: self.hardware.multiprocessors,
            first_serial,
            horizon: self.unfinished.first().map_or(first_serial, |(serial, _)| *serial),
            overlapped: &self.unfinished,
            passes_on_overlap: false.into(),
            atomicity: Mutex::default(),
            releases: Mutex::default(),
            roster: Roster::new(launch.resident_blocks(self.hardware)).into(),
        };
        grid.run(self.hardware.threads)?;
        if !grid.passes_on_overlap.into_inner() {
            self.synchronise();
        }
        self.unfinished.push((first_serial, launch.kernel.name.clone()));
        Ok(())
    }

    /// Orders every launch so far before any to come.
    pub fn synchronise(&mut self) {
        self.unfinished.clear();
    }
}
