//! A model on the best variant that works, and its move to the next when that one fails.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::device::{Device, Ready};
use crate::failure::Failure;
use crate::link::{Link, Wait};
use crate::model::Model;
use crate::notice::{Notice, Problem};
use crate::placement;
use crate::probe::{NEVER, Probe};
use crate::protocol::Request;

/// A default context starts here, unless the request needs more or the model was trained on less.
const DEFAULT_CONTEXT: usize = 8192;
/// Rather than go below this, the model moves to another device.
const LEAST_CONTEXT: usize = 512;
/// After this many faults on GPUs in one request, the rest of it is left to the CPU.
const MAX_GPU_FAULTS: usize = 4;
/// A disk that is slower, in bytes a second, counts as hung.
const SLOWEST_DISK: u64 = 5 << 20;

/// A loaded model. Dropping it ends its worker.
pub struct Engine {
    pub(crate) model: Model,
    pub(crate) probe: Probe,
    /// The cards in the driver's order, then the CPU.
    devices: Vec<Device>,
    /// The device in use, and its worker.
    serving: Option<(usize, Link)>,
    variant: String,
    context: usize,
    /// The least that a default context may be.
    needed: usize,
}

/// What one attempt at a request works with.
pub(crate) struct Attempt<'a> {
    pub link: &'a mut Link,
    pub device: &'a Device,
    pub probe: &'a Probe,
    pub context: usize,
}

impl Engine {
    pub(crate) fn open(probe: Probe, devices: Vec<Device>, model: Model, needed: usize) -> Result<Self> {
        let context = probe.options.context.unwrap_or(needed.max(DEFAULT_CONTEXT).min(model.trained_context));
        let mut engine = Self { model, probe, devices, serving: None, variant: String::new(), context, needed };
        engine.load()?;
        Ok(engine)
    }

    /// The id of the variant in use.
    pub fn variant(&self) -> &str {
        &self.variant
    }

    /// The tokens that each sequence can hold.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn vocabulary(&self) -> usize {
        self.model.vocabulary
    }

    /// Grows a default context to hold `tokens`, by loading the model again. It never grows past the one that the
    /// model was trained on, so compare with [`context`](Self::context) afterwards.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        let trained = self.model.trained_context;
        if self.probe.options.context.is_some() || tokens.min(trained) <= self.context {
            return Ok(());
        }
        self.needed = tokens.min(trained);
        self.context = self.needed.next_power_of_two().min(trained);
        self.load()
    }

    /// Runs `request` until it succeeds, on the next candidate after each fault. It must go on from where its last
    /// attempt ended.
    pub(crate) fn persist<T>(&mut self, mut request: impl FnMut(Attempt) -> Result<T, Failure>) -> Result<T> {
        let (mut gpu_faults, mut saw_nan, mut repeated) = (0, false, false);
        self.model.ensure_unchanged()?;
        loop {
            if self.serving.is_none() {
                // A smaller context could cut the answer short.
                self.needed = self.context;
                self.load()?;
            }
            let outcome = self.attempt(&mut request);
            // A change to the file explains any failure, and is the only failure to report.
            self.model.ensure_unchanged()?;
            let failure = match outcome {
                Ok(done) => return Ok(done),
                Err(Failure::Invalid(message)) => bail!(message),
                Err(failure) => failure,
            };
            let (index, _) = self.serving.take().expect("the attempt had a worker");
            let device = &mut self.devices[index];
            if failure == Failure::NotANumber && std::mem::replace(&mut saw_nan, true) && !device.is_gpu() {
                bail!("the model gives NaN logits on every variant tried, so {} is damaged", self.model.path.display());
            }
            // The worker may have been killed from outside, and after the CPU's last variant there is nothing.
            if matches!(failure, Failure::Died(_)) && !device.is_gpu() && !repeated {
                repeated = device.repeat_last();
            }
            device.reject(&failure, &self.probe);
            gpu_faults += usize::from(device.is_gpu());
            if device.is_gpu() && gpu_faults == MAX_GPU_FAULTS {
                self.devices.iter_mut().filter(|device| device.is_gpu()).for_each(Device::give_up);
                (self.probe.notify)(Notice::Problem(Problem::too_many_faults(gpu_faults)));
            }
        }
    }

    pub(crate) fn attempt<T>(&mut self, request: impl FnOnce(Attempt) -> Result<T, Failure>) -> Result<T, Failure> {
        let Some((index, link)) = &mut self.serving else { return Err(Failure::Invalid("no variant is left".into())) };
        let attempt = Attempt { link, device: &self.devices[*index], probe: &self.probe, context: self.context };
        let outcome = request(attempt);
        link.cancel();
        outcome
    }

    /// Loads the model into the worker at hand, or else into that of the next candidate.
    fn load(&mut self) -> Result<()> {
        loop {
            self.model.ensure_unchanged()?;
            let (index, mut link) = match self.serving.take() {
                Some(serving) => serving,
                None => {
                    let found = placement::first_ready(&mut self.devices, &self.probe)?;
                    let (index, Ready { link, variant }) = found.with_context(|| self.nothing_left())?;
                    self.variant = variant;
                    (index, link)
                }
            };
            let opened = self.open_model(&mut link, &self.devices[index]);
            self.model.ensure_unchanged()?;
            match opened {
                Ok(context) => {
                    (self.context, self.serving) = (context, Some((index, link)));
                    let (variant, device) = (self.variant.clone(), self.devices[index].name());
                    (self.probe.notify)(Notice::Picked { variant, device, context });
                    return Ok(());
                }
                Err(Failure::Invalid(message)) => bail!(message),
                Err(failure) => self.devices[index].reject(&failure, &self.probe),
            }
        }
    }

    /// Halves a default context until it fits, and returns the one that did.
    fn open_model(&self, link: &mut Link, device: &Device) -> Result<usize, Failure> {
        let wait = device.long_wait(&self.probe, format!("the model to load on {}", device.name()), &NEVER);
        let reading = Duration::from_secs(self.model.weight_bytes / SLOWEST_DISK);
        let grace = wait.grace.saturating_add(reading);
        let wait = Wait { announce: true, grace, must_read: device.is_gpu(), ..wait };
        let least = self.probe.options.context.unwrap_or(self.needed.max(LEAST_CONTEXT));
        let mut context = self.context;
        loop {
            let request = Request::OpenModel {
                model: self.model.path.clone().into(),
                context: count(context, "tokens of context")?,
                sequences: count(self.probe.options.sequences, "sequences")?,
                threads: self.probe.threads(),
                rewind: self.model.rewind,
            };
            match link.call(&request, &wait) {
                Ok(_) => return Ok(context),
                Err(Failure::OutOfMemory(_)) if context > least => context = least.max(context / 2),
                Err(Failure::OutOfMemory(why)) => {
                    let what = format!("the model does not fit with a context of {context} ({why})");
                    return Err(Failure::OutOfMemory(what));
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    fn nothing_left(&self) -> String {
        match &self.probe.options.variant {
            Some(id) => format!("{id} was asked for, and cannot run the model on this machine"),
            None if self.probe.options.require_gpu => {
                "no GPU can run the model, and --require-gpu rules out the CPU".into()
            }
            None => "no variant can run the model on this machine; `kiln doctor` shows more".into(),
        }
    }
}

fn count(number: usize, of: &str) -> Result<u32, Failure> {
    number.try_into().map_err(|_| Failure::Invalid(format!("{number} {of} are too many")))
}
