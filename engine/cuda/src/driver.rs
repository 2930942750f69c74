//! The few things that the engine needs of the CUDA driver, each owned by a type. Only CUDA 12.0 symbols are used.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::thread;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};
use kiln_abi::{Error, ErrorKind, Gpu, Result};
use memmap2::MmapMut;

use crate::driver_file;

/// An address on the card. Zero stands for none.
pub type Address = u64;

/// Calls the driver.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: handles come from the types here that own them, and pointers outlive the call. The result is read
        // as a bare number, since a newer driver has codes that cudarc's enum lacks.
        check(stringify!($function), std::hint::black_box(unsafe { sys::$function($($argument),*) } as u32))
    };
}

fn check(function: &str, code: u32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let mut name = c"unknown".as_ptr();
    if let Some(describe) = optional_symbol::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>("cuGetErrorName") {
        let mut known = null();
        // SAFETY: on success the driver points `known` at a static string.
        name = if unsafe { describe(code, &mut known) } == 0 { known } else { name };
    }
    let out_of_memory = code == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
    let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Fault };
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    Err(Error::new(kind, format_args!("{function} failed with CUDA error {code} ({name})")))
}

fn optional_symbol<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: callers give the symbol's true type.
    unsafe { sys::culib().get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

/// A card and its primary context, which stays for the life of the process: starting it again would be slow.
pub struct Device {
    context: sys::CUcontext,
    pub multiprocessors: usize,
    /// Whether a launch may overlap its predecessor inside a graph, which came with CUDA 12.3.
    pub can_overlap: bool,
    pub needs_cooperation: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(gpu: Gpu) -> Result<Self> {
        // SAFETY: loading the driver is what the caller asked for.
        if !driver_file::choose(gpu.driver) || !unsafe { sys::is_culib_present() } {
            return Err(Error::new(ErrorKind::Fault, format_args!("cannot load {}", gpu.driver.display())));
        }
        let (mut handle, mut context, mut multiprocessors, mut version) = (0, null_mut(), 0, 0);
        call!(cuInit(0))?;
        call!(cuDriverGetVersion(&mut version))?;
        call!(cuDeviceGet(&mut handle, gpu.ordinal as c_int))?;
        call!(cuDeviceGetAttribute(&mut multiprocessors, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, handle))?;
        let can_overlap = version >= 12_030;
        let device = Self {
            context,
            multiprocessors: multiprocessors as usize,
            can_overlap,
            needs_cooperation: needs_cooperation(handle, version),
        };
        device.make_current()?;
        Ok(device)
    }

    /// For the calling thread.
    pub fn make_current(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context))
    }
}

/// Whether blocks that wait on each other need a cooperative launch: the card has them, and may be shared through
/// NVIDIA's Multi-Process Service. Drivers before CUDA 12.3 cannot say that it is not.
fn needs_cooperation(device: sys::CUdevice, version: c_int) -> bool {
    const COOPERATIVE_LAUNCH: u32 = Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH as u32;
    const MPS_ENABLED: u32 = 133; // Too new for cudarc's enum.
    let get = optional_symbol::<unsafe extern "C" fn(*mut c_int, u32, sys::CUdevice) -> u32>("cuDeviceGetAttribute");
    let is_set = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer outlives the call.
        get.is_some_and(|get| unsafe { get(&mut value, attribute, device) } == 0) && value != 0
    };
    is_set(COOPERATIVE_LAUNCH) && (version < 12_030 || is_set(MPS_ENABLED))
}

pub struct DeviceMemory(Address);

impl DeviceMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address, bytes))?;
        Ok(Self(address))
    }

    pub fn address(&self) -> Address {
        self.0
    }

    /// Tells a simulated driver where a tensor lies, so that it can check accesses to the byte.
    pub fn describe(start: Address, bytes: usize, name: &str) {
        static DESCRIBE: OnceLock<Option<unsafe extern "C" fn(Address, usize, *const c_char)>> = OnceLock::new();
        if let Some(describe) = DESCRIBE.get_or_init(|| optional_symbol("kilnDescribeMemory")) {
            // SAFETY: the name outlives the call.
            unsafe { describe(start, bytes, CString::new(name).unwrap_or_default().as_ptr()) }
        }
    }
}

/// Pinned host memory, which kernels can read and write.
pub struct HostMemory<T> {
    start: *mut T,
    length: usize,
    address: Address,
}

impl<T: bytemuck::Pod> HostMemory<T> {
    pub fn new(length: usize) -> Result<Self> {
        let mut start = null_mut();
        call!(cuMemHostAlloc(&mut start, length * size_of::<T>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        let mut memory = Self { start: start.cast(), length, address: 0 };
        call!(cuMemHostGetDevicePointer_v2(&mut memory.address, start, 0))?;
        Ok(memory)
    }

    pub fn address(&self) -> Address {
        self.address
    }

    // SAFETY, for both: any bytes are a `T`, and callers touch them only while their stream is idle.

    pub fn get(&self) -> &[T] {
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }

    pub fn get_mut(&mut self) -> &mut [T] {
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

/// Many gigabytes of pinned host memory. The driver would take ten times as long to provide them itself.
pub struct PinnedPages {
    pages: MmapMut,
    pub address: Address,
}

impl PinnedPages {
    pub fn new(bytes: usize) -> Result<Self> {
        const PAGE_BYTES: usize = 4096;
        let mut pages = MmapMut::map_anon(bytes).map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
        #[cfg(target_os = "linux")]
        pages.advise(memmap2::Advice::HugePage).ok();
        let threads = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            for share in pages.chunks_mut(bytes.div_ceil(threads)) {
                scope.spawn(|| share.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0));
            }
        });
        call!(cuMemHostRegister_v2(pages.as_mut_ptr().cast(), bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
        let mut pinned = Self { pages, address: 0 };
        call!(cuMemHostGetDevicePointer_v2(&mut pinned.address, pinned.pages.as_mut_ptr().cast(), 0))?;
        Ok(pinned)
    }
}

pub struct Module(sys::CUmodule);

#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

// SAFETY: as for `Device`.
unsafe impl Send for Module {}
unsafe impl Send for Function {}
unsafe impl Send for Stream {}
unsafe impl<T: Send> Send for HostMemory<T> {}

impl Module {
    pub fn load(cubin: &[u8]) -> Result<Self> {
        let mut module = null_mut();
        call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
        Ok(Self(module))
    }

    /// A kernel, allowed up to `shared_bytes` of dynamic shared memory.
    pub fn function(&self, name: &str, shared_bytes: u32) -> Result<Function> {
        let (mut function, symbol) = (null_mut(), CString::new(name).unwrap_or_default());
        call!(cuModuleGetFunction(&mut function, self.0, symbol.as_ptr()))?;
        let attribute = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        call!(cuFuncSetAttribute(function, attribute, shared_bytes as c_int))?;
        Ok(Function(function))
    }
}

pub struct Launch {
    pub function: Function,
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether it may start before its predecessor has finished.
    pub overlaps: bool,
    /// Whether all its blocks must be on the card at once.
    pub together: bool,
}

pub struct Stream(sys::CUstream);

struct Recording(sys::CUgraph);

pub struct Graph(sys::CUgraphExec);

impl Stream {
    pub fn new() -> Result<Self> {
        let mut stream = null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Self(stream))
    }

    pub fn synchronize(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.0))
    }

    pub fn zero(&self, start: Address, bytes: usize) -> Result<()> {
        call!(cuMemsetD8Async(start, 0, bytes, self.0))
    }

    /// Pinned `bytes` must stay as they are until the stream is next idle. Others are taken at once.
    pub fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.0))
    }

    /// Either may be the address of pinned host memory.
    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.0))
    }

    pub fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.0))?;
        self.synchronize()
    }

    /// `arguments` is the kernel's one parameter.
    pub fn launch<A: ?Sized>(&self, launch: &Launch, arguments: &A) -> Result<()> {
        use sys::{CUlaunchAttributeID as Id, CUlaunchAttributeValue as Value};
        let flag = |id, value| sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let mut attributes = Vec::new();
        if launch.overlaps {
            let value = Value { programmaticStreamSerializationAllowed: 1 };
            attributes.push(flag(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value));
        }
        if launch.together {
            attributes.push(flag(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, Value { cooperative: 1 }));
        }
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: self.0,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameter = std::ptr::from_ref(arguments).cast_mut().cast::<c_void>();
        call!(cuLaunchKernelEx(&config, launch.function.0, &mut parameter, null_mut()))
    }

    /// Records the launches that `record` makes, without running them.
    pub fn capture(&self, record: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<Graph> {
        // Relaxed, since a kernel's first launch loads its module.
        call!(cuStreamBeginCapture_v2(self.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let recorded = record();
        let (mut graph, mut executable) = (null_mut(), null_mut());
        let recording = call!(cuStreamEndCapture(self.0, &mut graph)).map(|()| Recording(graph));
        recorded?;
        let recording = recording?;
        call!(cuGraphInstantiateWithFlags(&mut executable, recording.0, 0))?;
        Ok(Graph(executable))
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.0, self.0))
    }
}

/// Releasing fails only after a fault, which has been reported by then.
macro_rules! release_on_drop {
    ($($type:ident$(<$generic:ident>)?: |$this:ident| $function:ident($handle:expr);)*) => {$(
        impl$(<$generic>)? Drop for $type$(<$generic>)? {
            fn drop(&mut self) {
                let $this = self;
                let _ = call!($function($handle));
            }
        }
    )*};
}

release_on_drop! {
    DeviceMemory: |memory| cuMemFree_v2(memory.0);
    HostMemory<T>: |memory| cuMemFreeHost(memory.start.cast());
    PinnedPages: |pinned| cuMemHostUnregister(pinned.pages.as_mut_ptr().cast());
    Module: |module| cuModuleUnload(module.0);
    Stream: |stream| cuStreamDestroy_v2(stream.0);
    Recording: |recording| cuGraphDestroy(recording.0);
    Graph: |graph| cuGraphExecDestroy(graph.0);
}
