//! One card and its primary context.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, thread};

use kiln_cubin::Limits;
use kiln_machines::Version;
use kiln_ptx::{Gpu, Hardware, Kernel, Module};
use sha2::{Digest, Sha256};

use crate::status::{Error, Result};
use crate::work::{Stream, Work};

/// Few, so that grids sized by the card stay small.
const MULTIPROCESSORS: u32 = 4;

pub type Handle = usize;

/// Objects that callers know by opaque handles. No handle is ever given out twice.
pub struct Handles<T>(HashMap<Handle, T>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Handles<T> {
    pub fn add(&mut self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(Error::INVALID_HANDLE)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or(Error::INVALID_HANDLE)
    }

    pub fn all(&self) -> Vec<Handle> {
        self.0.keys().copied().collect()
    }
}

pub struct LoadedModule {
    pub hash: String,
    pub module: Module,
    /// Those that have been launched, and so decoded.
    pub kernels: HashMap<String, Arc<Kernel>>,
}

pub struct Function {
    pub module: Handle,
    pub name: String,
    pub opted_in_bytes: Option<u32>,
}

pub struct Card {
    pub profile: &'static kiln_machines::Gpu,
    pub uuid: [u8; 16],
    pub gpu: Gpu,
    pub retained: u32,
    /// The fault that every later call reports.
    pub poison: Option<Error>,
    pub hung: bool,
    pub launches: u64,
    pub modules: Handles<LoadedModule>,
    /// Unloaded modules, kept so that loading one again needs no decoding.
    pub unloaded: Vec<LoadedModule>,
    pub functions: Handles<Function>,
    pub streams: Handles<Stream>,
    pub default_stream: Stream,
    pub graphs: Handles<Arc<[Work]>>,
    /// The stream that each event was last recorded on.
    pub events: Handles<Option<Handle>>,
    pub pinned: HashMap<u64, Pinned>,
}

/// Page-locked host memory.
pub type Pinned = Vec<HostPage>;

#[derive(Clone, Copy)]
#[repr(align(4096))]
pub struct HostPage(#[allow(dead_code)] [u8; 4096]);

impl Card {
    pub fn new(profile: &'static kiln_machines::Gpu, slot: usize) -> Self {
        let Version(major, minor) = profile.compute;
        // A card newer than the table is taken to be like the last one in it.
        let limits = Limits::of_card((major * 10 + minor).min(120));
        let threads = env::var("KILN_SIM_THREADS").ok().and_then(|count| count.parse::<NonZero<usize>>().ok());
        let hardware = Hardware {
            multiprocessors: MULTIPROCESSORS,
            shared_bytes: limits.map_or(Limits::DEFAULT_SHARED_BYTES, |limits| limits.shared_bytes),
            threads: threads.or(thread::available_parallelism().ok()).map_or(1, NonZero::get),
        };
        let digest = Sha256::digest(format!("{slot} {} {}", profile.name, profile.memory_mib));
        Self {
            profile,
            uuid: std::array::from_fn(|index| digest[index]),
            gpu: Gpu::new(hardware),
            retained: 0,
            poison: None,
            hung: false,
            launches: 0,
            modules: Handles::default(),
            unloaded: Vec::new(),
            functions: Handles::default(),
            streams: Handles::default(),
            default_stream: Stream::default(),
            graphs: Handles::default(),
            events: Handles::default(),
            pinned: HashMap::new(),
        }
    }

    pub fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid));
        format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    pub fn total_bytes(&self) -> u64 {
        self.profile.memory_mib << 20
    }

    pub fn free_bytes(&self) -> u64 {
        self.total_bytes().saturating_sub(self.gpu.memory.used())
    }

    /// The value of a `CUdevice_attribute`.
    pub fn attribute(&self, attribute: u32) -> Result<u32> {
        let (Version(major, minor), hardware) = (self.profile.compute, self.gpu.hardware);
        Ok(match attribute {
            1 | 39 => Limits::THREADS_PER_BLOCK,
            2..=4 => Limits::BLOCK[attribute as usize - 2],
            5..=7 => Limits::GRID[attribute as usize - 5],
            8 => Limits::DEFAULT_SHARED_BYTES,
            9 | 12 | 82 => 65_536, // constant bytes, registers
            10 => 32,              // warp size
            16 => hardware.multiprocessors,
            17 | 18 | 20 | 115 => 0, // watchdog, integrated, compute mode, memory pools
            19 | 31 | 41 => 1,       // mapped host memory, concurrent kernels, unified addressing
            38 => 4 << 20,           // L2 bytes
            75 => major,
            76 => minor,
            81 => hardware.shared_bytes + self.attribute(111)?,
            95 => (major >= 6).into(), // cooperative launch
            97 => hardware.shared_bytes,
            106 => 16, // blocks per multiprocessor
            111 => {
                if major >= 8 {
                    1024
                } else {
                    0
                }
            } // shared bytes reserved per block
            133 => 0,  // shared through MPS
            _ => return Err(Error::INVALID_VALUE.because(format!("device attribute {attribute} is not simulated"))),
        })
    }
}
