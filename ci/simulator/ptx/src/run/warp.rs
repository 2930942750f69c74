//! One warp. Lanes that diverge form paths; the path that is furthest behind runs, so that paths rejoin early.

use std::collections::VecDeque;

use super::{ALL_LANES, Context, Lanes, Row, coordinates, has, lanes, per_lane, volume};
use crate::decode::{Action, Meeting};
use crate::fault::{FaultKind, Outcome};
use crate::memory::{Clock, Groups, InFlight};

/// How many steps a warp may loop through before the others get a turn.
const TURN: u64 = 1 << 16;

#[derive(Default)]
pub struct Warp {
    pub index: usize,
    /// `%tid` by axis.
    pub threads: [Lanes; 3],
    present: u32,
    /// The lanes that have not exited.
    pub live: u32,
    paths: Vec<Path>,
    pub clock: Clock,
    /// The block barrier that it waits at, and the step.
    pub barrier: Option<(usize, u32)>,
    /// How many threads voted for and against at its last barrier.
    pub votes: (u32, u32),
    /// Whether it has looked at something that another thread may change, and so might be spinning.
    pub polled: bool,
    /// Local memory, a row for each word.
    pub stack: Vec<Row>,
    pub copies: Groups,
    /// What the wgmma operations in flight read, by group. The last group is still open.
    pub products: VecDeque<Vec<InFlight>>,
}

#[derive(Clone, Copy)]
struct Path {
    step: u32,
    lanes: u32,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    /// Has had its turn.
    Resting,
    /// Waits at a collective instruction for these members.
    Meeting(u32),
}

impl Warp {
    pub fn new(index: usize, block: [u32; 3], local_bytes: u64) -> Self {
        let first = 32 * index as u64;
        let points: [[u32; 3]; 32] = per_lane!(lane => coordinates(first + lane as u64, block));
        Self {
            index,
            threads: [0, 1, 2].map(|axis| per_lane!(lane => points[lane][axis])),
            present: ALL_LANES >> 32u64.saturating_sub(volume(block) - first),
            stack: vec![Row([u32::MAX; 32]); local_bytes as usize / 4],
            ..Self::default()
        }
    }

    pub fn start(&mut self, horizon: u32) {
        self.live = self.present;
        self.paths.push(Path { step: 0, lanes: self.live, state: State::Ready });
        self.clock = Clock::new(horizon);
        self.copies = Groups::default();
        self.products = [Vec::new()].into();
    }

    pub fn first_thread(&self) -> u16 {
        32 * self.index as u16
    }

    /// Orders what the lanes have done before what they do next.
    pub fn synchronise(&mut self) {
        self.clock.tick(self.index);
    }

    /// A lane that has not finished, and the step where it stands.
    pub fn whereabouts(&self) -> Option<(usize, u32)> {
        let path = self.paths.iter().min_by_key(|path| path.step)?;
        Some((path.lanes.trailing_zeros() as usize, self.barrier.map_or(path.step, |(_, step)| step)))
    }

    fn park(&mut self, step: u32, lanes: u32, state: State) {
        match self.paths.iter_mut().find(|path| path.step == step) {
            _ if lanes == 0 => {}
            Some(path) => *path = Path { step, lanes: path.lanes | lanes, state },
            None => self.paths.push(Path { step, lanes, state }),
        }
    }

    fn wake(&mut self, which: impl Fn(State) -> bool) {
        self.paths.iter_mut().filter(|path| which(path.state)).for_each(|path| path.state = State::Ready);
    }

    fn take_hindmost(&mut self) -> Option<Path> {
        let ready = self.paths.iter().enumerate().filter(|(_, path)| path.state == State::Ready);
        let (index, _) = ready.min_by_key(|(_, path)| path.step)?;
        Some(self.paths.swap_remove(index))
    }
}

impl Context<'_> {
    /// Runs the warp until it ends, waits at a barrier or has had its turn.
    pub fn take_turn(&mut self) -> Outcome {
        self.warp.wake(|state| state == State::Resting);
        while self.warp.barrier.is_none() {
            if let Some(path) = self.warp.take_hindmost() {
                self.follow(path)?;
            } else if !self.meet_apart()? {
                break;
            }
        }
        Ok(())
    }

    /// Runs one path until it splits, waits, or reaches another.
    fn follow(&mut self, Path { step: mut at, lanes: active, .. }: Path) -> Outcome {
        let steps = &self.grid.launch.kernel.program.steps[..];
        let rejoin = self.warp.paths.iter().map(|path| path.step).filter(|&step| step > at).min().unwrap_or(u32::MAX);
        let turn_ends = self.block.steps_looped + TURN;
        while at != rejoin {
            let step = &steps[at as usize];
            let mask = active & self.registers.test(step.guard);
            (self.registers.mask, self.step) = (mask, at);
            at += 1;
            if mask == 0 {
                continue;
            }
            if let Action::Run(operation) = &step.action {
                operation(self)?;
                continue;
            }
            let (destination, state) = match step.action {
                Action::Jump(target) if target >= at => (target, State::Ready),
                Action::Jump(target) => {
                    self.block.steps_looped += u64::from(at - target);
                    let rests = self.warp.polled || self.block.steps_looped > turn_ends;
                    (target, if rests { State::Resting } else { State::Ready })
                }
                Action::Meet { members, ref operation, .. } => {
                    let members = members.map_or(Ok(ALL_LANES), |slot| self.members(self.registers.row(slot)))?;
                    if members & self.warp.live & !mask != 0 {
                        (self.step, State::Meeting(members))
                    } else {
                        self.warp.synchronise();
                        operation(self)?;
                        if self.warp.barrier.is_some() {
                            break;
                        }
                        continue;
                    }
                }
                Action::Exit | Action::Run(_) => {
                    self.warp.live &= !mask;
                    self.warp.wake(|state| matches!(state, State::Meeting(_)));
                    self.warp.park(at, active & !mask, State::Ready);
                    return Ok(());
                }
            };
            if mask == active && state == State::Ready && self.warp.paths.is_empty() {
                at = destination;
                continue;
            }
            if state == State::Resting {
                self.block.progressed |= !std::mem::take(&mut self.warp.polled);
            }
            self.warp.park(destination, mask, state);
            self.warp.park(at, active & !mask, State::Ready);
            return Ok(());
        }
        self.warp.park(at, active, State::Ready);
        Ok(())
    }

    /// Every lane that an active lane names in its member mask.
    fn members(&self, masks: Lanes) -> Outcome<u32> {
        if masks.iter().fold(ALL_LANES, |common, mask| common & mask) == ALL_LANES {
            return Ok(ALL_LANES);
        }
        lanes(self.registers.mask).try_fold(0, |members, lane| match has(masks[lane], lane) {
            true => Ok(members | masks[lane]),
            false => Err(self.fault(FaultKind::IllegalInstruction, lane, "a lane is not in its own member mask")),
        })
    }

    /// Lets paths that wait at different barrier instructions of one kind pass together, as they may from Volta on.
    fn meet_apart(&mut self) -> Outcome<bool> {
        let steps = &self.grid.launch.kernel.program.steps;
        for kind in [Meeting::WarpBarrier, Meeting::BlockBarrier] {
            let waiting = |path: &Path| match (path.state, &steps[path.step as usize].action) {
                (State::Meeting(members), Action::Meet { meeting, operation, .. }) if *meeting == kind => {
                    Some((*path, members, operation))
                }
                _ => None,
            };
            let group: Vec<_> = self.warp.paths.iter().filter_map(waiting).collect();
            let present = group.iter().fold(0, |present, (path, ..)| present | path.lanes);
            let Some(&(path, members, operation)) =
                group.iter().find(|(_, members, _)| members & self.warp.live & !present == 0)
            else {
                continue;
            };
            (self.registers.mask, self.step) = (path.lanes, path.step);
            self.warp.synchronise();
            operation(self)?;
            self.warp.paths.retain(|path| path.lanes & members == 0);
            for (path, ..) in group.iter().filter(|(path, ..)| path.lanes & members != 0) {
                self.warp.park(path.step + 1, path.lanes, State::Ready);
            }
            return Ok(true);
        }
        Ok(false)
    }
}

impl Warp {
    /// Whether another turn could get it further.
    pub fn can_run(&self) -> bool {
        self.barrier.is_none() && self.paths.iter().any(|path| !matches!(path.state, State::Meeting(_)))
    }
}
