//! Finds the modules that a compiler got wrong, and the highest cicc level at which they pass.

use anyhow::Result;

use super::evidence::{Demotion, Run};
use super::{Smoked, Smoker};
use crate::cicc::{self, Level, Levels};
use crate::plan::{Cuda, list};

/// Demotes modules of `smoked` until it passes. Returns false, and leaves a diagnosis, if it cannot.
pub fn cure(smoker: &Smoker, smoked: &mut Smoked) -> Result<bool> {
    let failure = |run: &Run| Some((run.failure()?, run.failed_case().cloned()));
    while let Some((cause, case)) = smoked.evidence.runs.iter().find_map(failure) {
        let Some(cuda) = smoked.built.variant.cuda().cloned() else { return Ok(false) };
        eprintln!("bisecting {}, which failed {cause}", cuda.id());
        let name = case.as_ref().map(|case| case.name.as_str());
        let passes = |candidate: &Cuda| -> Result<bool> {
            Ok(smoker.evidence(&smoker.builder.build_one(candidate)?, name)?.failure().is_none())
        };
        // Only a module that the case launched can be at fault. A crash does not say which those were.
        let launched: Vec<_> = case.iter().flat_map(|case| &case.launched).filter_map(|k| k.split_once('/')).collect();
        let is_suspect = |module: &&String| launched.is_empty() || launched.iter().any(|(used, _)| used == module);
        let suspects: Vec<_> = cuda.cicc.keys().filter(is_suspect).cloned().collect();

        let levels = match diagnose(&smoker.builder.plan.all_cuda, &cuda, &suspects, passes)? {
            Ok(levels) => levels,
            Err(diagnosis) => {
                smoked.evidence.diagnosis = Some(diagnosis);
                return Ok(false);
            }
        };
        let mut demotions = std::mem::take(&mut smoked.evidence.demotions);
        for (module, &to) in levels.iter().filter(|(module, level)| cuda.cicc[*module] != **level) {
            let earlier = demotions.extract_if(.., |earlier| earlier.module == *module).next();
            let from = earlier.map_or(cuda.cicc[module], |earlier| earlier.from);
            let reason = format!("above {to} it fails {}", name.unwrap_or("the smoke suite"));
            let pin = cicc::pin(&cuda.toolkit.version, cuda.architecture, module, to, &reason);
            demotions.push(Demotion { module: module.clone(), from, to, cause: cause.clone(), pin });
        }
        smoked.built = smoker.builder.build_one(&Cuda { cicc: levels, ..cuda })?;
        smoked.evidence = smoker.evidence(&smoked.built, None)?;
        smoked.evidence.demotions = demotions;
    }
    Ok(true)
}

/// The levels at which `failing` passes, or why no compiler is to blame.
fn diagnose(
    matrix: &[Cuda],
    failing: &Cuda,
    suspects: &[String],
    passes: impl Fn(&Cuda) -> Result<bool>,
) -> Result<Result<Levels, String>> {
    let is_peer = |peer: &&Cuda| peer.architecture == failing.architecture && peer.id() != failing.id();
    let peers: Vec<_> = matrix.iter().filter(is_peer).collect();
    let peers_pass = peers.iter().map(|peer| passes(peer)).collect::<Result<Vec<_>>>()?;
    if !peers.is_empty() && !peers_pass.contains(&true) {
        let versions = list([failing].iter().chain(&peers).map(|cuda| &cuda.toolkit.version));
        return Ok(Err(format!(
            "It fails under every toolkit ({versions}), so this is probably a bug in Kiln's source."
        )));
    }
    // A level at which a module does not compile, or fit its limits, is no cure.
    let passes_at = |levels: &Levels| {
        let verdict = passes(&Cuda { cicc: levels.clone(), ..failing.clone() });
        verdict.inspect_err(|error| eprintln!("{error:#}")).unwrap_or(false)
    };
    Ok(match search(&failing.cicc, suspects, passes_at) {
        None => Err(format!("It fails at every cicc level, in one of the modules {}.", list(suspects))),
        Some(levels) if levels == failing.cicc => {
            Err("It passed when run again, so the failure comes and goes.".into())
        }
        Some(levels) => Ok(levels),
    })
}

/// Lowers all suspects together until the variant passes, then raises each as far as it will go.
fn search(planned: &Levels, suspects: &[String], passes: impl Fn(&Levels) -> bool) -> Option<Levels> {
    let capped = |cap: Level| {
        let level = |module, level: Level| if suspects.contains(module) { level.min(cap) } else { level };
        planned.iter().map(|(module, planned)| (module.clone(), level(module, *planned))).collect::<Levels>()
    };
    let mut levels = Level::ALL.into_iter().rev().map(capped).filter(|levels| levels != planned).find(&passes)?;
    for module in suspects {
        let raised = |level| levels.clone().into_iter().chain([(module.clone(), level)]).collect::<Levels>();
        let higher = Level::ALL.into_iter().rev().filter(|level| levels[module] < *level && *level <= planned[module]);
        if let Some(passing) = higher.map(raised).find(&passes) {
            levels = passing;
        }
    }
    Some(levels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(levels: [Level; 3]) -> Levels {
        ["attention", "iq3_s", "norm"].map(String::from).into_iter().zip(levels).collect()
    }

    #[test]
    fn each_module_ends_at_the_highest_level_that_it_passes() {
        let planned = levels([Level::O3; 3]);
        let suspects: Vec<_> = planned.keys().cloned().collect();
        for choice in 0..63 {
            let highest = levels([choice % 4, choice / 4 % 4, choice / 16].map(|index| Level::ALL[index]));
            let passes = |tried: &Levels| tried.iter().all(|(module, level)| *level <= highest[module]);
            assert_eq!(search(&planned, &suspects, passes), Some(highest.clone()));
        }
    }

    #[test]
    fn a_failure_at_every_level_has_no_cure_and_others_are_never_rebuilt() {
        let passes = |tried: &Levels| {
            assert_eq!([tried["attention"], tried["norm"]], [Level::O3; 2]);
            false
        };
        assert_eq!(search(&levels([Level::O3; 3]), &["iq3_s".into()], passes), None);
    }
}
