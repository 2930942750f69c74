//! The way in: a [`Loader`] starts the driver at once, and then becomes an [`Engine`] or a [`Report`].

use std::path::Path;

use anyhow::{Result, ensure};

use crate::discovery::Search;
use crate::engine::Engine;
use crate::fleet::Fleet;
use crate::install::Install;
use crate::model::Model;
use crate::notice::Notice;
use crate::probe::Probe;
use crate::report::Report;
use crate::self_test::Case;
use crate::settings::{self, Settings};
use crate::shapes::Shapes;
use crate::worker;

/// How to load a model.
#[derive(Clone, Debug)]
pub struct Options {
    /// The tokens that each sequence can hold. By default, the largest sensible number that fits.
    pub context: Option<usize>,
    pub sequences: usize,
    /// CPU threads. By default, the physical cores that the process may use.
    pub threads: Option<usize>,
    /// Use this variant or fail.
    pub variant: Option<String>,
    /// Fail instead of falling back to the CPU.
    pub require_gpu: bool,
    /// The cards that may be used, by the driver's numbers, in the order in which they are tried. By default, all.
    pub gpus: Vec<u32>,
    /// The most bytes to take on each of those cards, with what the driver takes. The last goes for any after it too.
    pub gpu_memory: Vec<u64>,
    /// The most bytes of host memory that the model may take. By default, what the system has available.
    pub cpu_memory: Option<u64>,
}

impl Options {
    /// For the card with this index among those that may be used.
    pub(crate) fn cap(&self, card: usize) -> u64 {
        self.gpu_memory.get(card).or(self.gpu_memory.last()).copied().unwrap_or(u64::MAX)
    }
}

impl Default for Options {
    fn default() -> Self {
        let (context, threads, variant, require_gpu, gpus, gpu_memory, cpu_memory) = Default::default();
        Self { context, sequences: 1, threads, variant, require_gpu, gpus, gpu_memory, cpu_memory }
    }
}

/// A choice that has begun.
pub struct Loader {
    probe: Probe,
    search: Search,
}

impl Loader {
    /// Returns at once, while the driver starts in a worker: call it before other preparations, such as building a
    /// tokenizer. `notify` hears of each pick, rejection and long wait from here on, from any thread.
    pub fn start(install: &Install, options: Options, notify: impl Fn(Notice) + Send + Sync + 'static) -> Result<Self> {
        ensure!(worker::is_prepared(), "this program must call kiln_loader::become_worker_if_asked() first in main");
        let probe = Probe {
            install: options.variant.as_ref().map_or_else(|| Ok(install.clone()), |id| install.only(id))?,
            options,
            settings: Settings::from_environment()?,
            home: settings::home(),
            cases: Case::typical(),
            retest: false,
            notify: Box::new(notify),
        };
        ensure!(probe.allows_gpu() || probe.allows_cpu(), "--require-gpu rules out the CPU variant that was named");
        Ok(Self { search: Search::begin(&probe)?, probe })
    }

    /// Picks variants, tests them and loads a GGUF file. A default context holds at least `needed` tokens, if the model
    /// was trained on that many.
    pub fn open(self, model: &Path, needed: usize) -> Result<Engine> {
        self.open_with(model, needed, None)
    }

    /// As [`open`](Self::open), for jobs that come and go. The options' sequences and context are then limits, within
    /// which [`Engine::answer`] shapes the caches to fit the jobs and the memory.
    pub fn open_for_many(self, model: &Path) -> Result<Engine> {
        let shapes = Shapes::new(self.probe.options.sequences);
        self.open_with(model, 0, Some(shapes))
    }

    fn open_with(self, model: &Path, needed: usize, shapes: Option<Shapes>) -> Result<Engine> {
        let model = Model::read(model)?;
        let probe = Probe { cases: model.cases.clone(), ..self.probe };
        let fleet = Fleet::new(self.search.finish(&probe)?.gpus, &probe);
        Engine::open(probe, fleet, model, needed, shapes)
    }

    /// Chooses for all devices side by side. The self-test runs even where a pass is remembered.
    pub fn examine(self) -> Result<Report> {
        let probe = Probe { retest: true, ..self.probe };
        Report::of(self.search.finish(&probe)?, None, &probe)
    }

    /// As [`examine`](Self::examine), with the self-test for a GGUF file and the plan for it. Nothing is loaded.
    pub fn examine_for(self, model: &Path) -> Result<Report> {
        let model = Model::read(model)?;
        let probe = Probe { retest: true, cases: model.cases.clone(), ..self.probe };
        Report::of(self.search.finish(&probe)?, Some(&model), &probe)
    }
}
