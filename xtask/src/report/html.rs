//! report.html: one page with no scripts and nothing to fetch.

use std::fmt::Display;

use kiln_cubin::Limits;

use super::{CaseSummary, Report, Variant};
use crate::cache::Blob;
use crate::plan::{list, summary};

const LEGEND: &str = "<h2>Evidence</h2><dl>\
    <dt>native<dd>The shipped library ran on a device that the loader could give it to.\
    <dt>proxy<dd>The variant's own PTX ran on a real card of another architecture. Its ptxas step is unproven.\
    <dt>simulated<dd>The shipped library ran over a stand-in driver that executes each cubin's PTX, or under Wine or QEMU. \
    Its ptxas step, its timing, and the real system are unproven.</dl>";

/// A way to group cases into columns.
type Axis = for<'a> fn(&CaseSummary<'a>) -> &'a str;

impl Report<'_> {
    pub fn html(&self) -> String {
        let title = text(format!("Kiln {} for {}", self.version, self.target));
        let passed = self.variants.iter().filter(|variant| variant.smoke.passed).count();
        let archive = |(target, Blob { sha256, bytes })| {
            format!("<br>The archive for {target} has {}, and the SHA-256 <code>{sha256}</code>.", size(bytes))
        };
        let mut outcome: String = self.archives.clone().into_iter().map(archive).collect();
        if outcome.is_empty() {
            outcome += "<strong class=failed>Nothing was packaged.</strong>";
        }
        format!(
            "<!doctype html><html lang=en><meta charset=utf-8>\
             <meta name=viewport content=\"width=device-width, initial-scale=1\"><title>{title}</title>\n\
             <style>\n{}</style>\n<h1>{title}</h1><p>{passed} of {} variants passed. {outcome}</p>\n{}\n{}\n{}\n{LEGEND}\n",
            include_str!("page.css"),
            self.variants.len(),
            self.variants.iter().map(findings).collect::<String>(),
            self.grid(),
            self.overview(),
        )
    }

    fn grid(&self) -> String {
        let axes: [(&str, Axis); 2] = [("Model family", |case| case.family), ("Weight type", |case| case.format)];
        let (mut groups, mut columns) = (String::new(), Vec::new());
        for (title, axis) in axes {
            let mut names = Vec::new();
            for name in self.variants.iter().flat_map(Variant::cases).map(axis) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
            groups += &format!("<th colspan={}>{title}", names.len());
            columns.extend(names.into_iter().map(|name| (name, axis)));
        }
        let heads: String = columns.iter().map(|(name, _)| format!("<th>{}", text(name))).collect();
        let row = |variant: &Variant| {
            let cells = columns.iter().map(|(name, axis)| cell(variant.cases().filter(|case| axis(case) == *name)));
            let evidence = variant.smoke.evidence.map_or("not run".into(), |kind| kind.to_string());
            let (id, outcome) = (text(&variant.name), variant.smoke.outcome());
            format!("<tr><th>{id}<td class=\"{outcome}\">{evidence}{}\n", cells.collect::<String>())
        };
        format!(
            "<h2>Error against the f32 reference</h2><p>The case nearest to its tolerance, over all runs, as squared \
             error over squared logits. Yellow is past half of the tolerance. Point at a cell for its case.</p>\
             <div class=scroll><table class=grid><thead><tr><th rowspan=2>Variant<th rowspan=2>Evidence{groups}<tr>{heads}\
             <tbody>\n{}</table></div>",
            self.variants.iter().map(row).collect::<String>()
        )
    }

    fn overview(&self) -> String {
        let row = |variant: &Variant| {
            let smoke = &variant.smoke;
            let runs = smoke.runs.iter().map(|run| format!("{} <small>{}</small>", run.evidence, text(run.device)));
            let registers = variant.resources.iter().map(|kernel| (kernel.registers, &kernel.name)).max();
            let shared =
                variant.resources.iter().map(|kernel| (kernel.shared_bytes.div_ceil(1024), &kernel.name)).max();
            let spills = variant.spilling().map(|kernel| format!("{}: {} bytes", kernel.name, kernel.spill_bytes));
            format!(
                "<tr><th title={}>{}<td>{}<td>{}<td>{}<td class=number>{}<td class=number>{} of {}{}{}\
                 <td class=number title=\"{}\">{}<td class=number>{}<td class=number>{:.0} s<td class=number>{:.1} s\n",
                text(variant.sha256),
                text(&variant.name),
                text(variant.compiler),
                text(summary(&variant.cicc)),
                runs.collect::<Vec<_>>().join("<br>"),
                smoke.cases,
                smoke.kernels_run,
                smoke.kernels,
                gauge(registers, Limits::REGISTERS_PER_THREAD),
                gauge(shared, variant.shared_bytes_limit.unwrap_or(0) / 1024),
                text(list(spills)),
                variant.spilling().count(),
                size(variant.bytes),
                variant.build_seconds,
                smoke.runs.iter().fold(0.0, |seconds, run| seconds + run.seconds),
            )
        };
        format!(
            "<h2>Variants</h2><p>Registers and shared memory are the hungriest kernel's, beside the architecture's \
             limit. Point at a figure for the kernel.</p><div class=scroll><table><thead><tr><th>Variant<th>Compiler\
             <th>cicc<th>Runs<th>Cases<th>Kernels run<th>Registers<th>Shared KiB<th>Spilling<th>Size<th>Build<th>Smoke\
             <tbody>\n{}</table></div>",
            self.variants.iter().map(row).collect::<String>()
        )
    }
}

impl<'a> Variant<'a> {
    fn cases(&self) -> impl Iterator<Item = &CaseSummary<'a>> {
        self.smoke.runs.iter().flat_map(|run| &run.results)
    }
}

/// What a reader must know of a variant: its failure, its demotions, and what did not run.
fn findings(variant: &Variant) -> String {
    let id = text(&variant.name);
    let failure =
        variant.smoke.failure.iter().map(|failure| format!("<h2>{id} failed</h2><pre>{}</pre>", text(failure)));
    let demotions = variant.demotions.iter().map(|demotion| {
        let (module, cause, pin) = (text(&demotion.module), text(&demotion.cause), text(&demotion.pin));
        let heading = format!("{id}: {module} was demoted from {} to {}", demotion.from, demotion.to);
        format!("<h2>{heading}</h2><pre>{cause}</pre><p>Pin it in variants.toml:</p><pre>{pin}</pre>")
    });
    let not_run = (variant.smoke.passed && !variant.smoke.not_run.is_empty()).then(|| {
        format!("<p>{id} has code that no machine at hand could run: {}.</p>", text(list(&variant.smoke.not_run)))
    });
    failure.chain(demotions).chain(not_run).collect()
}

fn cell<'a>(cases: impl Iterator<Item = &'a CaseSummary<'a>>) -> String {
    let share = |case: &CaseSummary| case.error.zip(case.tolerance).map_or(f64::INFINITY, |(error, most)| error / most);
    let Some(worst) = cases.max_by(|a, b| share(a).total_cmp(&share(b))) else { return "<td>".into() };
    let class = match worst.passed {
        true if share(worst) <= 0.5 => "passed",
        true => "close",
        false => "failed",
    };
    let figure = |value: Option<f64>| value.map_or("none".into(), |value| format!("{value:.0e}"));
    let error = if worst.passed {
        figure(worst.error)
    } else {
        format!("✗ {}", worst.error.map_or("no result".into(), |error| figure(Some(error))))
    };
    format!("<td class={class} title=\"{}, tolerance {}\">{error}", text(worst.name), figure(worst.tolerance))
}

fn gauge(most: Option<(u32, &String)>, limit: u32) -> String {
    let Some((used, kernel)) = most else { return "<td>".into() };
    format!("<td class=number title=\"{}\">{used} of {limit}<meter max={limit} value={used}></meter>", text(kernel))
}

fn size(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

fn text(value: impl Display) -> String {
    value.to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_shows_its_worst_case_as_text() {
        let case = |name, error: Option<f64>| CaseSummary {
            name,
            family: "",
            format: "",
            passed: error.is_some(),
            error,
            tolerance: Some(1e-2),
        };
        let cases = [case("a", Some(1e-4)), case("b", Some(6e-3)), case("\"><script>", None)];
        assert_eq!(cell(cases[..2].iter()), "<td class=close title=\"b, tolerance 1e-2\">6e-3");
        assert_eq!(
            cell(cases.iter()),
            "<td class=failed title=\"&quot;&gt;&lt;script&gt;, tolerance 1e-2\">✗ no result"
        );
    }
}
