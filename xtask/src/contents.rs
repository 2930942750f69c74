//! All that one target's packages are made of, whether it was built here or by shards.

use std::process::Command;

use anyhow::{Context, Result};

use crate::build::{Builder, Built};
use crate::cache::read;
use crate::cargo;
use crate::plan::Plan;
use crate::platform::emulator::Emulator;
use crate::platform::imports;
use crate::release::Program;
use crate::smoke::Smoked;
use crate::smoke::evidence::Verdict;

pub struct Contents<'a> {
    pub plan: &'a Plan,
    pub program: Program,
    pub variants: Vec<Smoked>,
}

impl<'a> Contents<'a> {
    pub fn new(builder: Builder<'a>, variants: Vec<Smoked>) -> Result<Self> {
        Ok(Self { plan: builder.plan, program: program(builder)?, variants })
    }

    pub fn passed(&self) -> Vec<&Built> {
        let passed = self.variants.iter().filter(|variant| variant.verdict() == Verdict::Passed);
        passed.map(|variant| &variant.built).collect()
    }
}

/// The `kiln` program, once it has passed the audit and has run on the oldest glibc, or under Wine.
pub fn program(builder: Builder) -> Result<Program> {
    let (toolchain, cache) = (builder.toolchain, &builder.workshop.cache);
    let (path, emulator) = (cargo::program(toolchain)?.path, Emulator::provide(toolchain)?);
    let start = || match &emulator {
        Some(emulator) => emulator.command(&path),
        None => {
            let libraries = toolchain.sysroot().expect("the host is Linux").join("lib64");
            let mut loader = Command::new(libraries.join("ld-linux-x86-64.so.2"));
            loader.arg("--library-path").args([&libraries, &path]);
            loader
        }
    };
    let (binary, target) = (read(&path)?, toolchain.target);
    let program = imports::audit(target, &binary).and_then(|()| Program::new(cache, cache.store(&binary)?, start));
    program.with_context(|| format!("{} cannot ship for {target}", target.program()))
}
