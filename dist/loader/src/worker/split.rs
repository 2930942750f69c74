//! A model in parts, as one back end. Only the residual stream crosses a cut: each cache stays with its step.

use kiln_abi::{Backend, Batch, ErrorKind, Fork, KernelUse, Options, Output, Share, Span, Stage, Variant};
use kiln_model::{Capacity, Chunk, Engine, Executor, Outline, Rows};

use crate::failure::Failure;
use crate::placement::{Assignment, Site};
use crate::protocol::{Floats, Leg, Load};

/// The consecutive steps that one worker has, on its device and on the CPU variant that helps that.
pub struct Part {
    sites: Vec<Site>,
    own: kiln_abi::Session,
    /// With the number of tokens from which streamed steps run on the card.
    helper: Option<(kiln_abi::Session, usize)>,
}

/// The whole model, as the worker of its last part sees it.
pub struct Split<R> {
    pub part: Part,
    /// How many parts come before.
    pub peers: usize,
    /// Has one of those run a leg, and returns the residual stream.
    pub relay: R,
    pub width: usize,
    /// So that a window's ring, which one leg fills, still has all that the next leg reads.
    pub chunk_tokens: usize,
    /// Those that the peers have yet to make, which go with their next leg.
    pub forks: Vec<[u32; 3]>,
}

impl Part {
    pub fn new(load: &Load, own: kiln_abi::Session, helper: Option<(Variant, usize)>) -> Result<Self, Failure> {
        let open = |((variant, streaming_tokens), assignment): ((Variant, usize), Assignment)| {
            let load = Load { assignment, model: load.model.clone(), ..*load };
            match load.with_options(None, |options| variant.open(options)) {
                Ok(session) => Ok((session, streaming_tokens)),
                Err(error) if error.kind == ErrorKind::OutOfMemory => Err(Failure::OutOfHostMemory(error.message)),
                Err(error) => Err(error.into()),
            }
        };
        let helper = helper.zip(load.assignment.of_helper()).map(open).transpose()?;
        Ok(Self { sites: load.assignment.sites.clone(), own, helper })
    }

    /// For a part that is not the last. It checks its result, so that a fault is laid at the right card.
    pub fn advance(&mut self, leg: Leg) -> Result<Vec<f32>, Failure> {
        let Leg { forks, tokens, spans, stream: Floats(mut stream) } = leg;
        forks.into_iter().try_for_each(|[from, to, length]| self.fork(Fork { from, to, length }))?;
        let span = |[sequence, position, length]: [u32; 3]| Span { sequence, position, length, outputs: 0 };
        let spans: Vec<_> = spans.into_iter().map(span).collect();
        self.run(&Batch { tokens: &tokens, spans: &spans, top: 0 }, &mut stream, |_| {})?;
        if stream.iter().all(|value| value.is_finite()) { Ok(stream) } else { Err(Failure::NotANumber) }
    }

    fn fork(&mut self, fork: Fork) -> kiln_abi::Result<()> {
        self.helper.iter_mut().try_for_each(|(helper, _)| helper.fork(fork))?;
        self.own.fork(fork)
    }

    fn run(&mut self, batch: &Batch, stream: &mut [f32], mut rows: impl FnMut(Output)) -> kiln_abi::Result<()> {
        let streams = self.helper.as_ref().is_some_and(|&(_, least)| batch.tokens.len() >= least);
        let is_helped = |site: &Site| site.needs_helper() && !(streams && *site == Site::Streamed);
        let runner = |site: &Site| (*site != Site::Elsewhere).then(|| is_helped(site));
        let mut next = 0;
        for leg in self.sites.chunk_by(|a, b| runner(a) == runner(b)) {
            let steps = next..next + leg.len();
            next = steps.end;
            match (runner(&leg[0]), &mut self.helper) {
                (None, _) => {}
                (Some(true), Some((helper, _))) => rows(helper.run(batch, steps, stream)?),
                (Some(_), _) => rows(self.own.run(batch, steps, stream)?),
            }
        }
        Ok(())
    }
}

impl<R: FnMut(usize, Leg) -> anyhow::Result<Vec<f32>>> Split<R> {
    pub fn into_engine(self, outline: Outline, options: &Options) -> Engine<Self> {
        // The last part has capped the logits already.
        Engine::new(self, Outline { logit_cap: None, ..outline }, &Options { share: Share::default(), ..*options })
    }
}

impl<R: FnMut(usize, Leg) -> anyhow::Result<Vec<f32>>> Executor for Split<R> {
    fn capacity(&self) -> Capacity {
        Capacity { tokens: self.chunk_tokens, outputs: self.chunk_tokens }
    }

    fn run(&mut self, Chunk { tokens, spans, .. }: &Chunk, rows: &mut Rows) -> anyhow::Result<()> {
        let mut stream = vec![0.0; tokens.len() * self.width];
        let forks = std::mem::take(&mut self.forks);
        for peer in 0..self.peers {
            let spans = spans.iter().map(|span| [span.sequence, span.position, span.length]).collect();
            stream = (self.relay)(
                peer,
                Leg { forks: forks.clone(), tokens: tokens.clone(), spans, stream: Floats(stream) },
            )?;
        }
        let batch = Batch { tokens, spans, top: rows.top() as u32 };
        Ok(self.part.run(&batch, &mut stream, |output| rows.extend(output))?)
    }

    fn fork(&mut self, fork: Fork) -> anyhow::Result<()> {
        self.forks.push([fork.from, fork.to, fork.length]);
        Ok(self.part.fork(fork)?)
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.part.own.kernels()
    }
}

#[cfg(test)]
mod tests {
    use kiln_gguf::{Format, Gguf};
    use kiln_model::Plan;
    use kiln_model::check::Case;
    use kiln_model::seeded::Recipe;

    use super::*;
    use crate::placement::Anatomy;

    /// Two parts on the CPU, each with a helper for its networks, in chunks that cut the spans.
    #[test]
    fn every_family_gives_the_reference_logits_across_every_cut() {
        let (file, cpu) = (tempfile::NamedTempFile::new().unwrap(), Variant::linked(&kiln_cpu::KILN_VARIANT));
        for recipe in Recipe::every_kind(Format::F16) {
            let recipe =
                Recipe { layers: recipe.layers.max(3), width: 48, inner: 40, head_size: 32, vocabulary: 50, ..recipe };
            let case = Case { batches: vec![vec![9, 2], vec![1, 1], vec![3]], outputs: 2, ..Case::new(recipe) };
            let model = case.recipe.generate();
            std::fs::write(&file, &model).unwrap();
            let plan = Plan::read(&Gguf::from_bytes(model.clone()).unwrap()).unwrap();
            let (anatomy, options) = (Anatomy::of(&plan), case.options(&model, None));
            for &cut in &anatomy.cuts[1..] {
                let [mut first, last] = [0..cut, cut..anatomy.steps()].map(|steps| {
                    let site = |step| match steps.contains(&step) {
                        true if anatomy.networks.contains(&step) => Site::Streamed,
                        true => Site::Own,
                        false => Site::Elsewhere,
                    };
                    let (sites, context) = ((0..anatomy.steps()).map(site).collect(), options.context);
                    let assignment = Assignment { sites, context, sequences: 2, chunk_tokens: 4, expert_slots: 0 };
                    let load = Load { model: file.path().into(), assignment, threads: 1 };
                    Part::new(&load, load.with_options(None, |own| cpu.open(own)).unwrap(), Some((cpu, 4))).unwrap()
                });
                let relay = |_, leg| Ok(first.advance(leg)?);
                let split =
                    Split { part: last, peers: 1, relay, width: plan.width, chunk_tokens: 4, forks: Vec::new() };
                let mut engine = split.into_engine(plan.outline(), &options);
                let verdict = case.run(&mut engine, &options).unwrap();
                assert!(verdict.passed(), "{} cut at {cut}: {verdict:?}", plan.family);
            }
        }
    }
}
