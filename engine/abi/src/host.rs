//! The program's side: a library's C table as a [`Backend`].

use std::ffi::c_void;
use std::ops::Range;
use std::path::Path;

use crate::raw::{self, Sink, Table};
use crate::{
    ABI_VERSION, Backend, Batch, Error, ErrorKind, Footprint, Fork, KernelUse, Options, Output, Result, Source, Stage,
};

/// A loaded library. It stays loaded, since its threads and the driver's may outlive any session.
#[derive(Clone, Copy)]
pub struct Variant {
    table: &'static Table,
}

impl Variant {
    /// # Safety
    /// Loading runs the library's code: it must be a Kiln variant that this CPU can execute.
    pub unsafe fn load(path: &Path) -> Result<Self> {
        let fault = |error: libloading::Error| Error::new(ErrorKind::Fault, format!("{:#}", anyhow::anyhow!(error)));
        let library = Box::leak(Box::new(unsafe { libloading::Library::new(path) }.map_err(fault)?));
        let table: *const Table = *unsafe { library.get("kiln_variant") }.map_err(fault)?;
        match unsafe { table.cast::<u32>().read() } {
            ABI_VERSION => Ok(Self { table: unsafe { &*table } }),
            other => {
                let message = format!("{} has ABI version {other}, and this program {ABI_VERSION}", path.display());
                Err(Error::new(ErrorKind::Fault, message))
            }
        }
    }

    /// A variant that is linked into this program.
    pub fn linked(table: &'static Table) -> Self {
        Self { table }
    }

    /// What [`open`](Self::open) would allocate.
    pub fn footprint(&self, options: &Options) -> Result<Footprint> {
        let mut footprint = Footprint::default();
        // SAFETY: everything that the options point to outlives the call.
        checked(|error| unsafe { (self.table.footprint)(&raw_options(options), &mut footprint, error) })?;
        Ok(footprint)
    }

    pub fn open(&self, options: &Options) -> Result<Session> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: as above.
        checked(|error| unsafe { (self.table.open)(&raw_options(options), &mut handle, error) })?;
        Ok(Session { table: self.table, handle })
    }
}

fn raw_options(options: &Options) -> raw::Options {
    let (model_path, model_bytes) = match options.model {
        Source::File(path) => (path.into(), Default::default()),
        Source::Memory(bytes) => (Default::default(), bytes.into()),
    };
    raw::Options {
        model_path,
        model_bytes,
        driver_path: options.gpu.map(|gpu| gpu.driver.into()).unwrap_or_default(),
        ordinal: options.gpu.map_or(0, |gpu| gpu.ordinal),
        context: options.context,
        sequences: options.sequences,
        threads: options.threads,
        holds: options.share.holds.into(),
        expert_slots: options.share.expert_slots,
        chunk_tokens: options.share.chunk_tokens,
    }
}

/// A model loaded by a variant. It stays on the thread that opened it.
pub struct Session {
    table: &'static Table,
    handle: *mut c_void,
}

// SAFETY, for all below: `handle` came from this table's `open`, and is closed only on drop.

impl Session {
    fn feed(&mut self, batch: &Batch, leg: Option<&raw::Leg>) -> Result<Output<'_>> {
        let raw = raw::Batch { tokens: batch.tokens.into(), spans: batch.spans.into(), top: batch.top };
        let mut out = raw::Output { logits: Default::default(), top: Default::default() };
        checked(|error| unsafe { (self.table.forward)(self.handle, &raw, leg, &mut out, error) })?;
        Ok(unsafe { if batch.top == 0 { Output::Logits(out.logits.get()) } else { Output::Top(out.top.get()) } })
    }
}

impl Stage for Session {
    fn run(&mut self, batch: &Batch, steps: Range<usize>, stream: &mut [f32]) -> Result<Output<'_>> {
        let (floats, stream) = (stream.len(), stream.as_mut_ptr());
        self.feed(batch, Some(&raw::Leg { first_step: steps.start, end_step: steps.end, stream, floats }))
    }
}

impl Backend for Session {
    fn forward(&mut self, batch: &Batch) -> Result<Output<'_>> {
        self.feed(batch, None)
    }

    fn fork(&mut self, fork: Fork) -> Result<()> {
        checked(|error| unsafe { (self.table.fork)(self.handle, fork, error) })
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let mut lines = String::new();
        unsafe { (self.table.kernels)(self.handle, Sink::appending_to(&mut lines)) };
        let parse = |line: &str| {
            let (module, rest) = line.split_once(' ')?;
            let (name, launches) = rest.rsplit_once(' ')?;
            Some(KernelUse { module: module.into(), name: name.into(), launches: launches.parse().ok()? })
        };
        lines.lines().filter_map(parse).collect()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        unsafe { (self.table.close)(self.handle) }
    }
}

fn checked(call: impl FnOnce(Sink) -> u32) -> Result<()> {
    let mut message = String::new();
    let kind = match call(Sink::appending_to(&mut message)) {
        0 => return Ok(()),
        1 => ErrorKind::Invalid,
        2 => ErrorKind::OutOfMemory,
        4 => ErrorKind::CannotPin,
        _ => ErrorKind::Fault,
    };
    Err(Error { kind, message })
}
