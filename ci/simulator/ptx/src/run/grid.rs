//! A launch in progress: hands its blocks to the host's threads, and notices when they all wait for each other.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::block::{Resident, Status};
use super::{Launch, coordinates, volume};
use crate::fault::{Fault, Outcome};
use crate::memory::{Memory, Releases};

/// Starting threads pays only for a launch that has lasted this long.
const ALONE: Duration = Duration::from_micros(300);
/// How often every resident block must run without progress for that to be a deadlock.
const PATIENCE: usize = 1000;

pub struct Grid<'a> {
    pub launch: &'a Launch<'a>,
    pub memory: &'a Memory,
    pub parameters: Vec<u8>,
    pub multiprocessors: u32,
    /// The serial number of the first block.
    pub first_serial: u32,
    /// Blocks with a lower serial number had finished when this launch began.
    pub horizon: u32,
    /// The earlier launches that may still be running, by first serial number.
    pub overlapped: &'a [(u32, String)],
    /// Whether some block let the next launch begin before waiting for the last.
    pub passes_on_overlap: AtomicBool,
    /// Held throughout an atomic or volatile access.
    pub atomicity: Mutex<()>,
    pub releases: Mutex<Releases>,
    pub roster: Mutex<Roster>,
}

#[derive(Default)]
pub struct Roster {
    /// How many blocks the GPU can hold at once.
    capacity: u64,
    started: u64,
    resident: u64,
    /// Counts signs of progress anywhere.
    epoch: u64,
    /// How many resident blocks have run out of patience in this epoch.
    stuck: u64,
    fault: Option<Fault>,
}

impl Roster {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, ..Self::default() }
    }
}

impl Grid<'_> {
    pub fn run(&self, threads: usize) -> Result<(), Fault> {
        let began = Instant::now();
        std::thread::scope(|scope| {
            let mut helpers = threads - 1;
            self.work(&mut |unstarted| {
                if helpers > 0 && unstarted > 0 && began.elapsed() > ALONE {
                    for _ in 0..std::mem::take(&mut helpers).min(unstarted as usize) {
                        scope.spawn(|| self.work(&mut |_| {}));
                    }
                }
            });
        });
        self.roster.lock().unwrap().fault.take().map_or(Ok(()), Err)
    }

    fn work(&self, before_block: &mut dyn FnMut(u64)) {
        if let Err(fault) = self.run_blocks(before_block) {
            self.roster.lock().unwrap().fault.get_or_insert(*fault);
        }
    }

    /// Runs blocks one at a time, and takes on more at once only while they do not finish.
    fn run_blocks(&self, before_block: &mut dyn FnMut(u64)) -> Outcome {
        let blocks = volume(self.launch.grid);
        let (mut running, mut spare) = (VecDeque::new(), None);
        let (mut epoch, mut idle, mut finished, mut progressed) = (0, 0, false, false);
        loop {
            let mut roster = self.roster.lock().unwrap();
            if roster.fault.is_some() {
                return Ok(());
            }
            roster.resident -= u64::from(finished);
            let admitted = (roster.started < blocks && roster.resident < roster.capacity).then_some(roster.started);
            if admitted.is_some() {
                roster.started += 1;
                roster.resident += 1;
            }
            if progressed || admitted.is_some() {
                (roster.epoch, roster.stuck) = (roster.epoch + 1, 0);
            }
            idle = if std::mem::replace(&mut epoch, roster.epoch) == roster.epoch { idle + 1 } else { 0 };
            if idle == PATIENCE * running.len() {
                roster.stuck += running.len() as u64;
            }
            let deadlocked = roster.stuck == roster.resident;
            drop(roster);

            if let Some(index) = admitted {
                before_block(blocks - index - 1);
                let mut block = spare.take().unwrap_or_else(|| Resident::new(self));
                block.start(self, index);
                running.push_front(block);
            }
            let Some(mut block) = running.pop_front() else { return Ok(()) };
            if deadlocked {
                return Err(block.deadlock(self, "deadlock: every resident block waits for what never happens"));
            }
            (finished, progressed) = match block.run(self)? {
                Status::Finished => (true, true),
                Status::Unfinished { progressed } => (false, progressed),
            };
            if finished { spare = Some(block) } else { running.push_back(block) }
        }
    }

    /// Says who ran a step, and where it is in the source.
    pub fn name_thread(&self, serial: u32, thread: u16, step: u32) -> String {
        let Some(index) = serial.checked_sub(self.first_serial) else {
            let earlier = self.overlapped.iter().rfind(|(first, _)| *first <= serial).map_or("?", |(_, name)| name);
            return format!("in the earlier kernel `{earlier}`, which may still run until griddepcontrol.wait");
        };
        let ([x, y, z], kernel) = (coordinates(index.into(), self.launch.grid), self.launch.kernel);
        let who = match coordinates(thread.into(), self.launch.block) {
            _ if u64::from(thread) >= volume(self.launch.block) => "a copy".to_owned(),
            [x, y, z] => format!("thread ({x}, {y}, {z})"),
        };
        format!("by {who} of block ({x}, {y}, {z}) in kernel `{}` at {}", kernel.name, kernel.describe(step))
    }
}
