//! Why a model fits nowhere, and what would.

use kiln_abi::Footprint;

use super::mib;
use crate::notice::Problem;

pub struct Shortfall {
    /// The shortest context that would have done.
    pub context: u32,
    pub sequences: u32,
    /// With that context, on one device.
    pub needs: Footprint,
    /// The longest shorter one that fits.
    pub fitting_context: Option<u32>,
    /// Of all devices that may compute.
    pub bytes: u64,
}

impl Shortfall {
    /// `there` lists the memory that there is.
    pub fn explain(&self, there: &str) -> Problem {
        let Self { context, sequences, needs, .. } = *self;
        let each = if sequences > 1 { format!(" for each of {sequences} sequences") } else { String::new() };
        let [weights, caches, scratch] = [needs.weights, needs.caches, needs.scratch].map(mib);
        let left = self.bytes.saturating_sub(needs.caches + needs.scratch);
        let fix = match self.fitting_context {
            Some(shorter) => format!("pass --ctx {shorter}, with which it fits"),
            None if left < needs.weights => format!("use a model or a quantisation of up to {} MiB", mib(left)),
            None => "use a smaller model or quantisation, since its layers do not divide among these devices".into(),
        };
        let what = format!(
            "the model does not fit: it needs {weights} MiB for weights, {caches} MiB for a context of {context}{each} \
             and {scratch} MiB to work in, and there is {there}"
        );
        Problem { what, fix }
    }
}
