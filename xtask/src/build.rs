//! Turns planned variants into libraries: compile, audit, link.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::audit::{self, Usage};
use crate::cache::{self, Blob, Product, key};
use crate::cargo::{self, Part};
use crate::compile::{self, Compiled, Unit};
use crate::plan::{Cuda, Plan, Variant};
use crate::platform::Toolchain;
use crate::target::{Architecture, CpuLevel};
use crate::workshop::Workshop;
use crate::{link, ptx};

#[derive(Clone, Copy)]
pub struct Builder<'a> {
    pub workshop: &'a Workshop,
    pub plan: &'a Plan,
    pub toolchain: &'a Toolchain<'a>,
}

pub struct Built {
    pub variant: Variant,
    /// The version of nvcc or rustc.
    pub compiler: String,
    pub library: Blob,
    pub modules: Vec<Module>,
    /// How long compiling took when it was done, in this run or an earlier one.
    pub seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Module {
    pub name: String,
    pub compiled: Compiled,
    pub kernels: Vec<Usage>,
}

#[derive(Serialize, Deserialize)]
struct Seconds(f64);

impl Product for Seconds {}

impl Builder<'_> {
    /// Builds `variants`, CPU ones first. Cargo works beside the downloads and nvcc, and goes on to `later`.
    pub fn build(&self, variants: &[Variant], later: &[Part]) -> Result<Vec<Built>> {
        cargo::check_flags()?;
        self.toolchain.provide()?;
        let cuda: Vec<_> = variants.iter().filter_map(Variant::cuda).collect();
        let rust = || {
            let rustc = cargo::rustc_version(self.workshop)?;
            let built = variants.iter().filter_map(Variant::cpu).map(|level| self.cpu(level, &rustc));
            let built = built.collect::<Result<Vec<_>>>()?;
            let engine = (!cuda.is_empty()).then_some(cargo::cuda_engine as Part);
            engine.iter().chain(later).try_for_each(|part| part(self.toolchain).map(drop))?;
            Ok(built)
        };
        let (cpu, modules) = std::thread::scope(|scope| {
            let cpu = scope.spawn(|| self.workshop.jobs.one(rust));
            let modules = self.modules(&cuda);
            (cpu.join().expect("the job does not panic"), modules)
        });
        let (modules, mut built) = (modules?, cpu?);

        let linked = self.workshop.jobs.map(&modules, |modules| self.link(modules))?;
        built.extend(cuda.into_iter().zip(modules).zip(linked).map(|((cuda, modules), library)| Built {
            variant: Variant::Cuda(cuda.clone()),
            compiler: cuda.toolkit.version.to_string(),
            library,
            seconds: modules.iter().map(|module| module.compiled.seconds).sum(),
            modules,
        }));
        Ok(built)
    }

    pub fn build_one(&self, cuda: &Cuda) -> Result<Built> {
        Ok(self.build(&[Variant::Cuda(cuda.clone())], &[])?.remove(0))
    }

    /// Where a variant's library and evidence lie.
    pub fn folder(&self, variant: &Variant) -> PathBuf {
        self.plan.output.join(variant.id())
    }

    /// Copies a library from the cache to its folder.
    pub fn publish(&self, built: &Built) -> Result<PathBuf> {
        let path = self.folder(&built.variant).join(self.plan.target.library());
        self.workshop.cache.export(&built.library, &path)?;
        Ok(path)
    }

    /// The library that `built` would be had ptxas assembled its PTX for `card`. The inner error says why none exists.
    pub fn proxy(&self, built: &Built, cuda: &Cuda, card: Architecture) -> Result<Result<Blob>> {
        let (cache, toolkit) = (&self.workshop.cache, &cuda.toolkit);
        let Some(nearest) = toolkit.architectures.iter().filter(|target| target.runs_on(card)).max() else {
            return Ok(Err(anyhow::anyhow!("nvcc {} cannot target {card}", toolkit.version)));
        };
        let target = nearest.compiled_as();
        let limits = kiln_cubin::Limits::of_card(card.0).with_context(|| format!("the limits of {card} are unknown"));
        let retarget = |module: &Module, limits| {
            let compiled = cache.step(&key(("proxy", &toolkit.identity, &target, &module.compiled.ptx)), || {
                eprintln!("retargeting {} {} to {target}", cuda.id(), module.name);
                let ptx = String::from_utf8(cache.load(&module.compiled.ptx)?)?;
                compile::assemble(self.workshop, toolkit, &ptx::retarget(&ptx, &target), &target, false)
            })?;
            Ok(Module { name: module.name.clone(), kernels: audit::audit(cache, &compiled, limits)?, compiled })
        };
        let modules = limits.and_then(|limits| built.modules.iter().map(|module| retarget(module, limits)).collect());
        modules.map_or_else(|reason| Ok(Err(reason)), |modules: Vec<_>| self.link(&modules).map(Ok))
    }

    fn cpu(&self, level: CpuLevel, rustc: &str) -> Result<Built> {
        let clock = Instant::now();
        let engine = cargo::cpu_engine(self.toolchain, level).with_context(|| format!("cannot build cpu/{level}"))?;
        let library = link::cpu(self.toolchain, &engine).with_context(|| format!("cannot link cpu/{level}"))?;
        let measure = || Ok(Seconds(clock.elapsed().as_secs_f64()));
        let Seconds(seconds) = self.workshop.cache.step(&cache::key(("seconds", &library)), measure)?;
        Ok(Built { variant: Variant::Cpu(level), compiler: rustc.into(), library, modules: Vec::new(), seconds })
    }

    /// The audited modules of each variant.
    fn modules(&self, variants: &[&Cuda]) -> Result<Vec<Vec<Module>>> {
        let mut provided = BTreeSet::new();
        for Cuda { toolkit, .. } in variants.iter().filter(|cuda| provided.insert(&cuda.toolkit.identity)) {
            toolkit.provide(self.workshop)?;
        }
        let tasks: Vec<_> = variants.iter().flat_map(|cuda| cuda.cicc.keys().map(move |name| (*cuda, name))).collect();
        let finished = AtomicUsize::new(0);
        let modules = self.workshop.jobs.map(&tasks, |&(cuda, name)| {
            let (id, level) = (cuda.id(), cuda.cicc[name]);
            let module = self.module(cuda, name).with_context(|| format!("{id}, module {name}"))?;
            let count = finished.fetch_add(1, Ordering::Relaxed) + 1;
            if module.compiled.is_new {
                eprintln!(
                    "[{count}/{}] compiled {id} {name} at {level} in {:.1} s",
                    tasks.len(),
                    module.compiled.seconds
                );
            }
            Ok(module)
        })?;
        let mut modules = modules.into_iter();
        Ok(variants.iter().map(|cuda| modules.by_ref().take(cuda.cicc.len()).collect()).collect())
    }

    fn module(&self, cuda: &Cuda, name: &str) -> Result<Module> {
        let limits = audit::limits(cuda.architecture)?;
        let unit = Unit {
            toolkit: &cuda.toolkit,
            folder: &self.plan.kernels,
            source: &self.plan.modules[name],
            target: &cuda.architecture.compiled_as(),
            level: cuda.cicc[name],
            flags: &["-std=c++17".into(), format!("-DSHARED_LIMIT={}", limits.shared_bytes)],
            strict: true,
        };
        let compiled = compile::compile(self.workshop, &unit)?;
        Ok(Module { name: name.into(), kernels: audit::audit(&self.workshop.cache, &compiled, limits)?, compiled })
    }

    fn link(&self, modules: &[Module]) -> Result<Blob> {
        let cubins: Vec<_> = modules.iter().map(|module| (module.name.as_str(), &module.compiled.cubin)).collect();
        link::cuda(self.toolchain, &cargo::cuda_engine(self.toolchain)?, &cubins).context("cannot link a CUDA variant")
    }
}
