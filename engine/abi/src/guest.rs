//! The library's side: a [`Stage`] behind the C table. No panic crosses it.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::raw::{self, Sink};
use crate::{
    ABI_VERSION, Batch, Error, ErrorKind, Footprint, Fork, Gpu, Options, Output, Result, Share, Source, Stage,
};

pub use crate::raw::Table;

/// A back end that a library can export.
pub trait Open: Stage + Sized {
    /// What `open` would allocate.
    fn footprint(options: &Options) -> Result<Footprint>;

    fn open(options: &Options) -> Result<Self>;
}

/// Defines the library's one symbol, for a type that implements [`Open`].
#[macro_export]
macro_rules! export {
    ($backend:ty) => {
        #[unsafe(export_name = "kiln_variant")]
        pub static KILN_VARIANT: $crate::guest::Table = $crate::guest::table::<$backend>();
    };
}

pub const fn table<B: Open>() -> Table {
    Table {
        abi_version: ABI_VERSION,
        footprint: footprint::<B>,
        open: open::<B>,
        forward: forward::<B>,
        fork: fork::<B>,
        kernels: kernels::<B>,
        close: close::<B>,
    }
}

// SAFETY, for all below: `host` keeps each argument alive for the call, and passes only sessions that `open` made.

unsafe fn options(raw: &raw::Options) -> Options<'_> {
    unsafe {
        Options {
            model: raw.model_path.path().map_or(Source::Memory(raw.model_bytes.get()), Source::File),
            context: raw.context,
            sequences: raw.sequences,
            threads: raw.threads,
            gpu: raw.driver_path.path().map(|driver| Gpu { driver, ordinal: raw.ordinal }),
            share: Share { holds: raw.holds.get(), expert_slots: raw.expert_slots, chunk_tokens: raw.chunk_tokens },
        }
    }
}

unsafe extern "C" fn footprint<B: Open>(raw: &raw::Options, footprint: &mut Footprint, error: Sink) -> u32 {
    guarded(error, || {
        *footprint = B::footprint(&unsafe { options(raw) })?;
        Ok(())
    })
}

unsafe extern "C" fn open<B: Open>(raw: &raw::Options, session: &mut *mut c_void, error: Sink) -> u32 {
    guarded(error, || {
        *session = Box::into_raw(Box::new(B::open(&unsafe { options(raw) })?)).cast();
        Ok(())
    })
}

unsafe extern "C" fn forward<B: Open>(
    session: *mut c_void,
    raw: &raw::Batch,
    leg: Option<&raw::Leg>,
    out: &mut raw::Output,
    error: Sink,
) -> u32 {
    let backend = unsafe { &mut *session.cast::<B>() };
    let batch = unsafe { Batch { tokens: raw.tokens.get(), spans: raw.spans.get(), top: raw.top } };
    guarded(error, || {
        let output = match leg {
            None => backend.forward(&batch),
            Some(&raw::Leg { first_step, end_step, stream, floats }) => {
                backend.run(&batch, first_step..end_step, unsafe { std::slice::from_raw_parts_mut(stream, floats) })
            }
        };
        match output? {
            Output::Logits(logits) => out.logits = logits.into(),
            Output::Top(top) => out.top = top.into(),
        }
        Ok(())
    })
}

unsafe extern "C" fn fork<B: Open>(session: *mut c_void, fork: Fork, error: Sink) -> u32 {
    guarded(error, || unsafe { &mut *session.cast::<B>() }.fork(fork))
}

unsafe extern "C" fn kernels<B: Open>(session: *mut c_void, lines: Sink) {
    for kernel in unsafe { &*session.cast::<B>() }.kernels() {
        unsafe { lines.write(&format!("{} {} {}\n", kernel.module, kernel.name, kernel.launches)) };
    }
}

unsafe extern "C" fn close<B: Open>(session: *mut c_void) {
    drop(unsafe { Box::from_raw(session.cast::<B>()) });
}

fn guarded(sink: Sink, work: impl FnOnce() -> Result<()>) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(ErrorKind::Fault, format_args!("the engine panicked: {}", text.unwrap_or_default())))
    });
    let Err(error) = outcome else { return 0 };
    unsafe { sink.write(&error.message) };
    error.kind as u32
}
