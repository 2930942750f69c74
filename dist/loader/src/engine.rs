//! A model on the best variants that work, and its move to the next when one of them fails.

use anyhow::{Result, bail};

use crate::device::Device;
use crate::failure::Failure;
use crate::fleet::{Demand, Fleet};
use crate::link::Link;
use crate::model::Model;
use crate::notice::{Notice, Problem};
use crate::placement::{Placement, Summary};
use crate::probe::Probe;
use crate::shapes::Shapes;

/// After this many faults on GPUs in one request, the rest of it is left to the CPU.
const MAX_GPU_FAULTS: usize = 4;

/// A loaded model. Dropping it ends its workers.
pub struct Engine {
    pub(crate) model: Model,
    pub(crate) probe: Probe,
    fleet: Fleet,
    /// Where the model is, and the worker that leads.
    serving: Option<(Placement, Link)>,
    /// Of the latest placement.
    summary: Summary,
    variant: String,
    /// The least that a default context may be.
    needed: usize,
    /// Present if the sequences and their context follow the jobs.
    shapes: Option<Shapes>,
}

/// What one attempt at a request works with.
pub(crate) struct Attempt<'a> {
    pub link: &'a mut Link,
    pub device: &'a Device,
    pub probe: &'a Probe,
    pub summary: &'a Summary,
    pub shapes: Option<&'a mut Shapes>,
}

impl Engine {
    pub(crate) fn open(
        probe: Probe,
        fleet: Fleet,
        model: Model,
        needed: usize,
        shapes: Option<Shapes>,
    ) -> Result<Self> {
        let (summary, variant) = Default::default();
        let mut engine = Self { model, probe, fleet, serving: None, summary, variant, needed, shapes };
        engine.load()?;
        Ok(engine)
    }

    /// The id of the variant in use. Of several, it is that of the card with the last layers.
    pub fn variant(&self) -> &str {
        &self.variant
    }

    /// Where the model is, and the memory that it takes there.
    pub fn placement(&self) -> &Summary {
        &self.summary
    }

    /// The tokens that each sequence can hold.
    pub fn context(&self) -> usize {
        self.summary.context
    }

    /// The most tokens that a [job](Self::answer) can come to have.
    pub fn longest_context(&self) -> usize {
        self.shapes.as_ref().map_or(self.context(), Shapes::longest_context)
    }

    pub fn vocabulary(&self) -> usize {
        self.model.outline.vocabulary
    }

    /// Grows a default context to hold `tokens`, by loading the model again. It never grows past the one that the
    /// model was trained on, so compare with [`context`](Self::context) afterwards.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        if self.probe.options.context.is_some() || tokens.min(self.model.trained_context) <= self.context() {
            return Ok(());
        }
        // Loading is too slow to be done for a few tokens more.
        self.needed = tokens.max(self.context() + self.context() / 4);
        self.load()
    }

    /// Runs `request` until it succeeds, on a new placement after each fault. It must go on from where its last
    /// attempt ended.
    pub(crate) fn persist<T>(&mut self, mut request: impl FnMut(Attempt) -> Result<T, Failure>) -> Result<T> {
        let (mut gpu_faults, mut saw_nan, mut repeated) = (0, false, false);
        self.model.ensure_unchanged()?;
        loop {
            if self.serving.is_none() {
                // A smaller context could cut the answer short, so it is the last resort.
                self.needed = self.context();
                if self.load().is_err() {
                    self.needed = 0;
                    self.shapes.iter_mut().for_each(Shapes::forget_need);
                    self.load()?;
                }
            }
            let outcome = self.attempt(&mut request);
            // A change to the file explains any failure, and is the only failure to report.
            self.model.ensure_unchanged()?;
            let failure = match outcome {
                Ok(done) => return Ok(done),
                Err(Failure::Invalid(message)) => bail!(message),
                Err(failure) => failure,
            };
            let placement = self.serving.take().expect("the attempt had a worker").0;
            let (index, failure) = failure.of(placement.leader().budget.device).blame()?;
            let device = &mut self.fleet.devices[index];
            let is_gpu = device.is_gpu();
            if failure == Failure::NotANumber && std::mem::replace(&mut saw_nan, true) && !is_gpu {
                bail!("the model gives NaN logits on every variant tried, so {} is damaged", self.model.path.display());
            }
            // The worker may have been killed from outside, and after the CPU's last variant there is nothing.
            if matches!(failure, Failure::Died(_)) && !is_gpu && !repeated {
                repeated = device.repeat_last();
            }
            self.fleet.penalize(index, &failure, &placement, &self.probe);
            gpu_faults += usize::from(is_gpu);
            if is_gpu && gpu_faults == MAX_GPU_FAULTS {
                self.fleet.devices.iter_mut().filter(|device| device.is_gpu()).for_each(Device::give_up);
                (self.probe.notify)(Notice::Problem(Problem::too_many_faults(gpu_faults)));
            }
        }
    }

    pub(crate) fn attempt<T>(&mut self, request: impl FnOnce(Attempt) -> Result<T, Failure>) -> Result<T, Failure> {
        let Some((placement, link)) = &mut self.serving else {
            return Err(Failure::Invalid("no variant is left".into()));
        };
        let device = &self.fleet.devices[placement.leader().budget.device];
        let outcome =
            request(Attempt { link, device, probe: &self.probe, summary: &self.summary, shapes: self.shapes.as_mut() });
        link.cancel();
        outcome
    }

    /// Plans and loads, until that succeeds. Workers that are at hand are used again.
    pub(crate) fn load(&mut self) -> Result<()> {
        if let Some((placement, link)) = self.serving.take() {
            // Workers that fail here are lost, and new ones take their place.
            _ = self.fleet.disband(&placement, link, &self.probe);
        }
        let needed = self.shapes.as_ref().map_or(self.needed, Shapes::needed);
        let demand = Demand::new(&self.model, needed, &self.probe)?;
        let demand = Demand { sequences: if self.shapes.is_some() { 1 } else { demand.sequences }, ..demand };
        loop {
            self.model.ensure_unchanged()?;
            let planned = self.fleet.plan(demand);
            self.model.ensure_unchanged()?;
            let mut placement = planned??;
            let shaped = self.shapes.iter_mut().try_for_each(|shapes| {
                shapes.plan(&mut self.fleet, &placement, demand).map(|shaped| placement = shaped)
            });
            let loaded = shaped.and_then(|()| self.fleet.load(&placement, demand));
            self.model.ensure_unchanged()?;
            let Err(failure) = loaded else {
                self.summary = self.fleet.summarize(&placement, &self.model);
                self.variant = self.fleet.devices[placement.leader().budget.device].variant().id.clone();
                self.serving = Some((placement.clone(), self.fleet.muster(&placement)));
                (self.probe.notify)(Notice::placed(&self.summary));
                return Ok(());
            };
            let (index, failure) = failure.blame()?;
            self.fleet.penalize(index, &failure, &placement, &self.probe);
        }
    }
}
