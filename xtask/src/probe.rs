//! `cargo xtask probe`: builds anyone's kernel every way, and has `ci/probe` run and judge each build.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cargo_metadata::semver::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cicc::Level;
use crate::compile::{Compiled, Unit, compile};
use crate::matrix::Matrix;
use crate::plan::list;
use crate::target::Architecture;
use crate::toolkit::Toolkit;
use crate::workshop::{Workshop, command};
use crate::{cache, cargo, pin};

#[derive(clap::Args)]
pub struct Probe {
    /// Names the kernel, its grid and its arguments: see docs/probe.md
    #[arg(value_name = "LAUNCH.toml")]
    launch: PathBuf,
    /// nvcc's version, which is fetched, or a toolkit's folder [default: every pinned one]
    #[arg(long = "toolkit", value_name = "VERSION")]
    toolkits: Vec<String>,
    /// [default: those in variants.toml]
    #[arg(long = "arch", value_name = "sm_N", value_parser = architecture)]
    architectures: Vec<Architecture>,
    #[arg(long)]
    json: bool,
}

/// sm_90 is built as sm_90a, so either name will do.
fn architecture(name: &str) -> Result<Architecture> {
    name.replace("sm_90a", "sm_90").parse()
}

#[derive(Deserialize, Serialize)]
struct Finding {
    verdict: String,
    detail: String,
}

#[derive(Serialize)]
struct Row {
    toolkit: Version,
    arch: Architecture,
    cicc: Level,
    #[serde(flatten)]
    finding: Finding,
}

impl Probe {
    pub fn run(self) -> Result<()> {
        let rows = self.rows(&Workshop::open()?)?;
        print!("{}", if self.json { serde_json::to_string(&rows)? + "\n" } else { table(&rows)? });
        let failures = rows.iter().filter(|row| row.finding.verdict != "ok").count();
        ensure!(failures == 0, "{failures} of {} builds are not ok", rows.len());
        Ok(())
    }

    fn rows(&self, workshop: &Workshop) -> Result<Vec<Row>> {
        let source: PathBuf = self.ask_judge(workshop, None)?;
        let (folder, name) = source.parent().zip(source.file_name()).context("the source is no file")?;
        let targets = self.targets(workshop)?;
        // The lowest levels come first, since the judge believes the first of evenly split builds.
        let builds: Vec<_> =
            Level::ALL.iter().flat_map(|&level| targets.iter().map(move |target| (target, level))).collect();
        eprintln!("compiling {} {} ways", name.display(), builds.len());
        let compiled = workshop.jobs.map(&builds, |&((toolkit, architecture), level)| {
            let (source, target) = (Path::new(name), &architecture.compiled_as());
            Ok(compile(workshop, &Unit { toolkit, folder, source, target, level, flags: &[], strict: false }))
        })?;

        let describe = |Compiled { ptx, resources, .. }: &Compiled| {
            let registers = BTreeMap::from_iter(resources.iter().map(|(kernel, used)| (kernel, used.registers)));
            json!({"ptx": workshop.cache.path(ptx), "registers": registers})
        };
        let scratch = workshop.cache.scratch()?;
        let list = scratch.path().join("builds.json");
        cache::write(&list, &serde_json::to_vec(&Vec::from_iter(compiled.iter().flatten().map(describe)))?)?;
        let mut findings = self.ask_judge::<Vec<Finding>>(workshop, Some(&list))?.into_iter();

        let mut rows = Vec::new();
        for (((toolkit, arch), cicc), compiled) in builds.into_iter().zip(compiled) {
            let finding = match compiled {
                Ok(_) => findings.next().context("a build has no verdict")?,
                Err(error) => Finding { verdict: "compile-error".into(), detail: format!("{error:#}") },
            };
            rows.push(Row { toolkit: toolkit.version.clone(), arch: *arch, cicc, finding });
        }
        rows.sort_by_key(|row| (row.toolkit.clone(), row.arch));
        Ok(rows)
    }

    /// Each toolkit, fetched, with each of the architectures that it can target.
    fn targets(&self, workshop: &Workshop) -> Result<Vec<(Toolkit, Architecture)>> {
        let matrix = Matrix::read(&workshop.root.join("variants.toml"))?;
        let mut names = BTreeSet::from_iter(self.toolkits.iter().cloned());
        if names.is_empty() {
            names.extend(matrix.pins.keys().map(Version::to_string));
        }
        let mut architectures = BTreeSet::from_iter(self.architectures.iter().copied());
        if architectures.is_empty() {
            architectures
                .extend(matrix.cuda.values().flat_map(|family| &family.architectures).map(|one| *one.get_ref()));
        }
        let mut targets = Vec::new();
        for name in &names {
            let toolkit = match Version::parse(name) {
                Ok(version) if !matrix.pins.contains_key(&version) => Toolkit::pinned(
                    workshop,
                    &matrix.channel,
                    &version,
                    &pin::resolve(workshop, &matrix.channel, &version)?,
                ),
                _ => Toolkit::named(workshop, &matrix, name)?,
            };
            for &architecture in architectures.iter().filter(|wanted| toolkit.architectures.contains(wanted)) {
                toolkit.provide(workshop)?;
                targets.push((toolkit.clone(), architecture));
            }
        }
        for wanted in &self.architectures {
            ensure!(targets.iter().any(|(_, have)| have == wanted), "{wanted} is no target of nvcc {}", list(&names));
        }
        Ok(targets)
    }

    fn ask_judge<T: DeserializeOwned>(&self, workshop: &Workshop, builds: Option<&Path>) -> Result<T> {
        let (judge, launch) = (cargo::probe(workshop)?.path, &self.launch);
        let output = command!(".", "{judge} {launch} {builds...}").output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

/// A line for each toolkit and architecture, then each different detail once.
fn table(rows: &[Row]) -> Result<String> {
    let line = |cells: Vec<String>| {
        let text: String = cells
            .iter()
            .enumerate()
            .map(|(index, cell)| format!("{cell:0$}", if index < 2 { 10 } else { 15 }))
            .collect();
        format!("{}\n", text.trim_end())
    };
    let mut text =
        line(["toolkit".into(), "arch".into()].into_iter().chain(Level::ALL.map(|level| level.to_string())).collect());
    for levels in rows.chunks(Level::ALL.len()) {
        let verdicts = levels.iter().map(|row| row.finding.verdict.clone());
        text +=
            &line([levels[0].toolkit.to_string(), levels[0].arch.to_string()].into_iter().chain(verdicts).collect());
    }
    // Details that differ only in the PTX that they quote tell the same story.
    let story = |row: &Row| row.finding.detail.split(" (PTX line").next().unwrap_or_default().to_owned();
    let mut told = BTreeSet::from([String::new()]);
    for row in rows.iter().filter(|row| told.insert(story(row))) {
        let others = match rows.iter().filter(|other| story(other) == story(row)).count() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        writeln!(text, "\n{} {} {}{others}: {}", row.toolkit, row.arch, row.cicc, row.finding.detail)?;
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The builds that are not ok.
    fn flagged(launch: &str, toolkits: &[&str], architectures: &[u32]) -> Vec<String> {
        let workshop = Workshop::open().unwrap();
        let probe = Probe {
            launch: workshop.root.join(launch),
            toolkits: toolkits.iter().map(|&name| name.into()).collect(),
            architectures: architectures.iter().map(|&number| Architecture(number)).collect(),
            json: true,
        };
        let rows = probe.rows(&workshop).unwrap().into_iter().filter(|row| row.finding.verdict != "ok");
        rows.map(|row| format!("{} {} {} {}", row.toolkit, row.arch, row.cicc, row.finding.verdict)).collect()
    }

    #[test]
    #[ignore = "needs the pinned toolkits"]
    fn exactly_the_known_miscompile_is_flagged() {
        let known = ["sm_100 O2", "sm_100 O3", "sm_120 O2", "sm_120 O3"].map(|build| format!("13.2.51 {build} fault"));
        assert_eq!(flagged("ci/probe/examples/packed_lookup.toml", &[], &[]), known);
    }

    #[test]
    #[ignore = "needs the pinned toolkits"]
    fn everyday_cuda_gives_what_a_real_card_gave_at_every_level() {
        assert_eq!(flagged("ci/probe/examples/everyday.toml", &["12.8.93"], &[50, 90, 120]), [""; 0]);
    }

    #[test]
    #[ignore = "needs the pinned toolkits"]
    fn conversions_of_8_bit_floats_give_what_the_toolkits_software_does() {
        assert_eq!(flagged("ci/probe/examples/minifloats.toml", &["12.8.93"], &[50, 120]), [""; 0]);
    }
}
