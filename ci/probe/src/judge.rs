//! Runs every build, and compares its outputs with what is expected or with what most builds give.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use anyhow::Result;
use serde::Serialize;

use crate::launch::{LaunchFile, Output};
use crate::run::{Build, run};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Ok,
    OverLimit,
    Fault,
    Differs,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub detail: String,
}

/// Each output's bytes. Builds that give the same share one copy.
type Outputs = Arc<Vec<Vec<u8>>>;

/// Where the builds are split evenly, the one that comes first is believed.
pub fn judge(file: &LaunchFile, builds: &[Build]) -> Result<Vec<Finding>> {
    let results = run_all(file, builds)?;
    let mut standards = Vec::new();
    for (index, (_, output)) in file.outputs().enumerate() {
        let given: Vec<&[u8]> = results.iter().flatten().map(|outputs| &outputs[index][..]).collect();
        standards.push(match &output.expected {
            Some(expected) => (&expected[..], "the expected file has".to_owned()),
            None => {
                let (standard, votes) = most_agreed(output, &given);
                (standard, format!("{votes} of {} builds give", given.len()))
            }
        });
    }
    let compare = |outputs: &Outputs| {
        let mut all = file.outputs().zip(outputs.iter()).zip(&standards);
        let detail = all.find_map(|(((number, output), given), (standard, authority))| {
            let (index, count) = difference(output, given, standard)?;
            let bytes = output.element.bytes();
            let [given, standard] = [given, *standard].map(|all| output.element.decode(&all[index * bytes..][..bytes]));
            Some(format!(
                "argument {number} differs in {count} places: element {index} is {given}, where {authority} {standard}"
            ))
        });
        Finding {
            verdict: if detail.is_some() { Verdict::Differs } else { Verdict::Ok },
            detail: detail.unwrap_or_default(),
        }
    };
    Ok(results.iter().map(|result| result.as_ref().map_or_else(Finding::clone, compare)).collect())
}

/// Each build has one thread, so that float atomics add in the same order every time.
fn run_all(file: &LaunchFile, builds: &[Build]) -> Result<Vec<Result<Outputs, Finding>>> {
    let distinct = Mutex::new(Vec::<Outputs>::new());
    let share = |outputs: Vec<Vec<u8>>| {
        let mut distinct = distinct.lock().unwrap();
        let shared = distinct.iter().find(|known| ***known == outputs).cloned().unwrap_or_else(|| outputs.into());
        distinct.push(shared.clone());
        shared
    };
    let (next, results) = (AtomicUsize::new(0), Vec::from_iter(builds.iter().map(|_| OnceLock::new())));
    let work = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && index < builds.len()
        {
            results[index].get_or_init(|| run(file, &builds[index]).map(|result| result.map(share)));
        }
    };
    let cores = thread::available_parallelism()?.get();
    thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// The result that the most others agree with, and how many those are.
fn most_agreed<'a>(output: &Output, given: &[&'a [u8]]) -> (&'a [u8], usize) {
    let mut distinct: Vec<(&[u8], usize)> = Vec::new();
    for &bytes in given {
        match distinct.iter_mut().find(|(known, _)| std::ptr::eq(*known, bytes)) {
            Some((_, count)) => *count += 1,
            None => distinct.push((bytes, 1)),
        }
    }
    let agreeing = |standard| distinct.iter().filter(move |(bytes, _)| difference(output, bytes, standard).is_none());
    let votes = distinct.iter().map(|&(standard, _)| (standard, agreeing(standard).map(|(_, count)| count).sum()));
    votes.rev().max_by_key(|&(_, votes)| votes).unwrap_or_default()
}

/// The first element that is out of tolerance, and how many are.
fn difference(output: &Output, given: &[u8], standard: &[u8]) -> Option<(usize, usize)> {
    if std::ptr::eq(given, standard) {
        return None;
    }
    let element = output.element;
    let [given, standard] = [given, standard].map(|bytes| bytes.chunks(element.bytes()).map(|one| element.decode(one)));
    let magnitudes = standard.clone().map(|number| number.real().abs()).filter(|magnitude| magnitude.is_finite());
    let margin = output.tolerance * magnitudes.fold(0.0, f64::max);
    let mut wrong =
        given.zip(standard).enumerate().filter(|(_, (given, standard))| !given.is_within(margin, *standard));
    Some((wrong.next()?.0, 1 + wrong.count()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The verdicts on builds that each store one float, given as a PTX literal, at an offset.
    fn verdicts(keys: &str, stores: &[(&str, u32)]) -> Vec<Verdict> {
        verdicts_of("grid = [1]\nblock = [1]", keys, stores)
    }

    fn verdicts_of(shape: &str, keys: &str, stores: &[(&str, u32)]) -> Vec<Verdict> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("two.bin"), 2f32.to_le_bytes()).unwrap();
        let build = |(index, (value, offset)): (usize, &(&str, u32))| {
            let ptx = folder.path().join(format!("{index}.ptx"));
            let body = format!(".reg .b64 a; ld.param.u64 a, [out]; st.global.f32 [a+{offset}], {value};");
            fs::write(&ptx, format!(".version 8.0\n.target sm_75\n.entry _Z1kPf(.param .u64 out) {{ {body} }}"))
                .unwrap();
            Build { ptx, registers: [("_Z1kPf".into(), 8)].into() }
        };
        let output = "[[argument]]\ntype = 'f32'\ncount = 1\noutput = true";
        let text = format!("source = 'two.bin'\nkernel = 'k'\n{shape}\n{output}\n{keys}");
        let file = LaunchFile::parse(&text, folder.path()).unwrap();
        let builds: Vec<_> = stores.iter().enumerate().map(build).collect();
        judge(&file, &builds).unwrap().into_iter().map(|finding| finding.verdict).collect()
    }

    #[test]
    fn a_launch_past_the_architectures_limits_is_no_fault() {
        for (shape, verdict) in [
            ("grid = [1, 65536]\nblock = [1]", Verdict::OverLimit),
            ("grid = [1]\nblock = [33, 32]", Verdict::OverLimit),
            ("grid = [1]\nblock = [1]\nshared_bytes = 65537", Verdict::OverLimit),
            ("grid = [65536]\nblock = [1]\nshared_bytes = 65536", Verdict::Ok),
        ] {
            assert_eq!(verdicts_of(shape, "", &[("1.0", 0)]), [verdict], "{shape}");
        }
    }

    #[test]
    fn the_majority_or_the_expected_file_decides() {
        use Verdict::{Differs, Fault, Ok};
        let builds = [("2.0", 0), ("1.0", 0), ("1.01", 0), ("1.0", 4), ("0f7fffffff", 0)];
        assert_eq!(verdicts("tolerance = 0.02", &builds), [Differs, Ok, Ok, Fault, Differs]);
        assert_eq!(verdicts("", &builds), [Ok, Differs, Differs, Fault, Differs]);
        assert_eq!(verdicts("expect = 'two.bin'", &[("1.0", 0), ("1.0", 0), ("2.0", 0)]), [Differs, Differs, Ok]);
    }
}
