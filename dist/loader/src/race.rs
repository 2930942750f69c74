//! The first card, in the user's order, that has a working variant.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::device::Device;
use crate::failure::Failure;
use crate::probe::Probe;

/// How long the first card has the driver to itself. A healthy one is ready by then, and no other is touched.
const HEAD_START: Duration = Duration::from_secs(2);

/// Once the first card is late or has failed, all others start side by side, so that their deadlines overlap.
/// The winner is still the first in order, whichever was faster.
pub fn first_card(devices: &mut [Device], probe: &Probe) -> Result<Option<usize>, Failure> {
    let decided = &AtomicBool::new(false);
    let cards = devices.iter_mut().enumerate().filter(|(_, device)| device.is_gpu() && !device.is_spent());
    thread::scope(|scope| {
        let mut waiting = cards.map(|(index, device)| {
            let (sender, outcome) = mpsc::channel();
            scope.spawn(move || _ = sender.send(device.prepare(probe, decided).map(|ready| ready.then_some(index))));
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
