//! The kernels that the builder linked into this variant. A module is loaded when one of its kernels is first used.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use kiln_abi::{Error, ErrorKind, KernelUse};
use kiln_cubin::Shape;

use crate::driver::{Device, Function, Launch, Module, Stream};

/// An entry of the table that the builder writes. A null name ends it.
#[repr(C)]
struct LinkedModule {
    name: *const c_char,
    cubin: *const u8,
    bytes: usize,
}

unsafe extern "C" {
    static kiln_modules: [LinkedModule; 0];
}

struct Cubin {
    name: String,
    bytes: &'static [u8],
    loaded: Mutex<Option<Module>>,
}

pub struct Kernel {
    pub shape: Shape,
    name: String,
    cubin: Arc<Cubin>,
    function: Mutex<Option<Function>>,
    launches: AtomicU64,
}

pub struct Kernels {
    kernels: BTreeMap<String, Kernel>,
    constants: BTreeMap<String, u32>,
}

impl Kernels {
    pub fn linked(device: &Device) -> Result<Self> {
        // SAFETY: the builder's table is static, and is read no further than its end.
        let table = (0..).map(|index| unsafe { &*(&raw const kiln_modules).cast::<LinkedModule>().add(index) });
        let (mut kernels, mut constants) = (BTreeMap::new(), BTreeMap::new());
        let damaged = |error| Error::new(ErrorKind::Fault, error);
        for module in table.take_while(|module| !module.name.is_null()) {
            let cubin = Arc::new(Cubin {
                name: unsafe { CStr::from_ptr(module.name) }.to_string_lossy().into(),
                bytes: unsafe { std::slice::from_raw_parts(module.cubin, module.bytes) },
                loaded: Mutex::default(),
            });
            constants.extend(kiln_cubin::constants(cubin.bytes).map_err(damaged)?);
            for kiln_cubin::Kernel { name, mut shape } in kiln_cubin::kernels(cubin.bytes).map_err(damaged)? {
                shape.overlaps &= device.can_overlap;
                let (function, launches) = Default::default();
                kernels.insert(name.clone(), Kernel { shape, name, cubin: cubin.clone(), function, launches });
            }
        }
        Ok(Self { kernels, constants })
    }

    pub fn get(&self, name: &str) -> Result<&Kernel> {
        let missing = || Error::new(ErrorKind::Fault, format_args!("the variant lacks the kernel {name}"));
        Ok(self.kernels.get(name).ok_or_else(missing)?)
    }

    pub fn constant(&self, name: &str) -> Result<usize> {
        let missing = || Error::new(ErrorKind::Fault, format_args!("the variant lacks the constant {name}"));
        Ok(self.find_constant(name).ok_or_else(missing)?)
    }

    pub fn find_constant(&self, name: &str) -> Option<usize> {
        self.constants.get(name).map(|&value| value as usize)
    }

    /// The kernels whose names start so.
    pub fn family(&self, prefix: String) -> impl Iterator<Item = &Kernel> {
        self.kernels
            .range(prefix.clone()..)
            .map(|(_, kernel)| kernel)
            .take_while(move |kernel| kernel.name.starts_with(&prefix))
    }

    pub fn uses(&self) -> Vec<KernelUse> {
        let describe = |kernel: &Kernel| KernelUse {
            module: kernel.cubin.name.clone(),
            name: kernel.name.clone(),
            launches: kernel.launches.load(Ordering::Relaxed),
        };
        self.kernels.values().map(describe).collect()
    }
}

impl Kernel {
    /// How many blocks cover this many of its rows.
    pub fn blocks_for(&self, rows: usize) -> usize {
        rows.div_ceil(self.shape.rows as usize)
    }

    /// `arguments` mirrors the kernel's `Arguments`.
    pub fn launch<A>(&self, stream: &Stream, grid: [usize; 3], arguments: &A) -> Result<()> {
        self.launch_with_shared(stream, grid, self.shape.shared_bytes as usize, arguments)
    }

    pub fn launch_with_shared<A>(&self, stream: &Stream, grid: [usize; 3], bytes: usize, arguments: &A) -> Result<()> {
        self.start(stream, grid, bytes, false, arguments)
    }

    /// For blocks that wait on each other, at most one for each SM. Alone on the card they all get an SM in the end.
    /// On a shared one the driver must see to it, which keeps the launch from starting early.
    pub fn launch_together<A: ?Sized>(
        &self,
        stream: &Stream,
        device: &Device,
        grid: [usize; 3],
        bytes: usize,
        arguments: &A,
    ) -> Result<()> {
        self.start(stream, grid, bytes, device.needs_cooperation, arguments)
    }

    fn start<A: ?Sized>(
        &self,
        stream: &Stream,
        grid: [usize; 3],
        bytes: usize,
        together: bool,
        arguments: &A,
    ) -> Result<()> {
        self.launches.fetch_add(1, Ordering::Relaxed);
        let Shape { threads, overlaps, .. } = self.shape;
        let (grid, shared_bytes) = (grid.map(|blocks| blocks as u32), bytes as u32);
        let launch =
            |function| stream.launch(&Launch { function, grid, threads, shared_bytes, overlaps, together }, arguments);
        self.function().and_then(launch).with_context(|| format!("kernel {}", self.name))
    }

    fn function(&self) -> kiln_abi::Result<Function> {
        let mut function = self.function.lock().expect("no panic while loading");
        if let Some(function) = *function {
            return Ok(function);
        }
        let module = match &mut *self.cubin.loaded.lock().expect("no panic while loading") {
            Some(module) => module.function(&self.name, self.shape.shared_bytes),
            unloaded => unloaded.insert(Module::load(self.cubin.bytes)?).function(&self.name, self.shape.shared_bytes),
        };
        Ok(*function.insert(module?))
    }
}
