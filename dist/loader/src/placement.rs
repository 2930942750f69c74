//! Which device gets the model: the first card in the driver's order that has a working variant, or else the CPU.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::device::{Device, Ready};
use crate::failure::Failure;
use crate::probe::Probe;

/// How long the first card has the driver to itself. A healthy one is ready by then, and no other is touched.
const HEAD_START: Duration = Duration::from_secs(2);

/// The index of the first of `devices` that gets ready, with its worker.
pub fn first_ready(devices: &mut [Device], probe: &Probe) -> Result<Option<(usize, Ready)>, Failure> {
    let (gpus, cpu): (Vec<_>, Vec<_>) = devices
        .iter_mut()
        .enumerate()
        .filter(|(_, device)| !device.is_spent())
        .partition(|(_, device)| device.is_gpu());
    match race(gpus, probe)? {
        None => race(cpu, probe),
        found => Ok(found),
    }
}

/// Once the first device is late or has failed, all others start side by side, so that their deadlines overlap.
/// The winner is still the first in order, whichever was faster.
fn race(devices: Vec<(usize, &mut Device)>, probe: &Probe) -> Result<Option<(usize, Ready)>, Failure> {
    let decided = &AtomicBool::new(false);
    thread::scope(|scope| {
        let mut waiting = devices.into_iter().map(|(index, device)| {
            let (sender, outcome) = mpsc::channel();
            scope.spawn(move || _ = sender.send(device.prepare(probe, decided).map(|ready| Some((index, ready?)))));
            outcome
        });
        let Some(first) = waiting.next() else { return Ok(None) };
        if let Ok(outcome @ (Ok(Some(_)) | Err(_))) = first.recv_timeout(HEAD_START) {
            return outcome;
        }
        let running: Vec<_> = [first].into_iter().chain(waiting).collect();
        let winner = running.into_iter().find_map(|outcome| outcome.recv().ok()?.transpose());
        decided.store(true, Ordering::Relaxed);
        winner.transpose()
    })
}
