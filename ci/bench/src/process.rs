//! Runs a program, and notes what it cost.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

pub struct Finished {
    pub output: Vec<u8>,
    pub seconds: f64,
    /// The most resident memory of the process, or of any one child of its own.
    pub peak_bytes: f64,
}

pub fn run(command: &mut Command) -> Result<Finished> {
    // A child's peak starts from its parent's, so forget ours.
    std::fs::write("/proc/self/clear_refs", "5").context("cannot reset the peak of resident memory")?;
    let start = Instant::now();
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let mut child = child.with_context(|| format!("cannot start {command:?}"))?;
    let mut output = Vec::new();
    child.stdout.take().expect("it is piped").read_to_end(&mut output)?;
    // SAFETY: zeros are a valid `rusage`, and nothing else waits for this child.
    let (mut status, mut usage) = (-1, unsafe { std::mem::zeroed() });
    unsafe { libc::wait4(child.id() as libc::pid_t, &mut status, 0, &mut usage) };
    ensure!(status == 0, "this failed; run it to see why: {command:?}");
    Ok(Finished { output, seconds: start.elapsed().as_secs_f64(), peak_bytes: usage.ru_maxrss as f64 * 1024.0 })
}
