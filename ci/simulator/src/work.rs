//! What streams and graphs hold, and how a card carries it out.
//!
//! A launch runs when it is submitted, and its fault is reported by the next call. A copy from or to page-locked
//! memory waits until something needs it, so that a host that reuses its buffer too early gets wrong numbers.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use kiln_machines::Fault;
use kiln_ptx::{Kernel, Launch};

use crate::card::{Card, Handle};
use crate::driver;
use crate::status::{Error, Result};

static TRACES: LazyLock<bool> = LazyLock::new(|| std::env::var_os("KILN_SIM_TRACE").is_some());

pub enum Work {
    Launch(Box<KernelCall>),
    Upload { to: u64, from: u64, bytes: u64 },
    Download { to: u64, from: u64, bytes: u64 },
    Copy { to: u64, from: u64, bytes: u64 },
    Fill { to: u64, value: u8, bytes: u64 },
}

pub struct KernelCall {
    pub kernel: Arc<Kernel>,
    pub toolkit_major: u32,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub opted_in_bytes: Option<u32>,
    pub arguments: Vec<Vec<u8>>,
    pub dependent: bool,
}

impl KernelCall {
    pub fn launch(&self) -> Launch<'_> {
        let Self { ref kernel, grid, block, shared_bytes, opted_in_bytes, ref arguments, dependent, .. } = *self;
        Launch { kernel, grid, block, shared_bytes, opted_in_bytes, arguments, dependent, distortion: None }
    }
}

#[derive(Default)]
pub struct Stream {
    deferred: Vec<Work>,
    pub capture: Option<Vec<Work>>,
}

impl Card {
    pub fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        // The null, legacy and per-thread streams.
        if handle <= 2 { Ok(&mut self.default_stream) } else { self.streams.get(handle) }
    }

    pub fn submit(&mut self, handle: Handle, work: Work) -> Result {
        let can_wait = match work {
            Work::Upload { from: host, bytes, .. } | Work::Download { to: host, bytes, .. } => {
                self.gpu.memory.contains(host, bytes)
            }
            _ => false,
        };
        match self.stream(handle)? {
            Stream { capture: Some(captured), .. } => captured.push(work),
            Stream { deferred, .. } if can_wait => deferred.push(work),
            _ if matches!(work, Work::Download { .. }) => {
                return self.finish(handle).and_then(|()| self.execute(&work));
            }
            _ => return self.flush(handle).and_then(|()| self.execute(&work)),
        }
        Ok(())
    }

    /// Carries out what a stream has put off.
    pub fn flush(&mut self, handle: Handle) -> Result {
        let stream = self.stream(handle)?;
        if stream.capture.is_some() {
            return Err(Error::STREAM_CAPTURE_UNSUPPORTED.because("a stream is waited for during its capture"));
        }
        std::mem::take(&mut stream.deferred).iter().try_for_each(|work| self.execute(work))
    }

    /// Waits for a stream.
    pub fn finish(&mut self, handle: Handle) -> Result {
        if self.hung {
            driver::hang();
        }
        self.flush(handle)?;
        self.gpu.synchronise();
        self.poison.map_or(Ok(()), Err)
    }

    pub fn finish_all(&mut self) -> Result {
        self.streams.all().into_iter().chain([0]).try_for_each(|handle| self.finish(handle))
    }

    pub fn execute(&mut self, work: &Work) -> Result {
        let memory = &mut self.gpu.memory;
        // SAFETY: the caller of the copy promised these host bytes until it has finished.
        match *work {
            _ if self.poison.is_some() || self.hung => {}
            Work::Launch(ref call) => {
                self.poison = self.run(call).err();
                return Ok(());
            }
            Work::Upload { bytes: 0, .. } | Work::Download { bytes: 0, .. } | Work::Fill { bytes: 0, .. } => {}
            Work::Upload { to, from, bytes } => {
                memory.write(to, unsafe { std::slice::from_raw_parts(from as _, bytes as _) })?
            }
            Work::Download { to, from, bytes } => unsafe {
                memory.read(from, bytes)?.as_ptr().copy_to(to as _, bytes as _)
            },
            Work::Copy { to, from, bytes } => {
                let copied = memory.read(from, bytes)?.to_vec();
                memory.write(to, &copied)?;
            }
            Work::Fill { to, value, bytes } => memory.fill(to, value, bytes)?,
        }
        self.gpu.synchronise();
        Ok(())
    }

    fn run(&mut self, call: &KernelCall) -> Result {
        let (profile, mut launch) = (self.profile, call.launch());
        let affected =
            profile.fault_toolkit.as_ref().is_none_or(|name| *name == format!("cuda_v{}", call.toolkit_major));
        self.launches += 1;
        match profile.fault.filter(|_| affected && self.launches > profile.fault_after_launches) {
            Some(Fault::IllegalInstruction) => return Err(Error::ILLEGAL_INSTRUCTION),
            Some(Fault::Crash) => driver::crash(),
            Some(Fault::Hang) => self.hung = true,
            Some(Fault::WrongResult) => launch.distortion = Some(|value| f32::from_bits(value.to_bits() ^ 1 << 22)),
            Some(Fault::Nan) => launch.distortion = Some(|_| f32::NAN),
            Some(Fault::NoContext) | None => {}
        }
        let began = Instant::now();
        self.gpu.launch(&launch)?;
        if *TRACES {
            let KernelCall { kernel, grid, block, .. } = call;
            eprintln!("simulated GPU: {} {grid:?} x {block:?} took {} us", kernel.name, began.elapsed().as_micros());
        }
        Ok(())
    }
}
