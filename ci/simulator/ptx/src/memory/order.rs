//! Happens-before. Within a block it is a vector clock over warps; between blocks, a table of who released what.

use std::collections::HashMap;
use std::sync::Mutex;

/// The clock entry, after those of the 32 warps, for copies that an mbarrier tracks.
pub const COPY_ENGINE: usize = 32;

type Times = [u32; COPY_ENGINE + 1];

/// What a warp knows to have happened.
#[derive(Clone)]
pub struct Clock {
    /// For each warp of its block, the time before which its accesses are ordered. Its own entry is its present.
    pub seen: Times,
    /// The same for the writes that a fence has made visible to other blocks.
    fenced: Times,
    /// The same for the writes that a proxy fence has made visible to wgmma and bulk copies.
    pub proxied: Times,
    /// Whether any fence came before, so that an atomic write releases.
    has_fenced: bool,
    /// Blocks with a lower serial number have finished.
    pub horizon: u32,
    acquired: Acquired,
}

impl Default for Clock {
    fn default() -> Self {
        Self::new(0)
    }
}

fn raise(times: &mut Times, others: &Times) {
    times.iter_mut().zip(others).for_each(|(time, other)| *time = (*time).max(*other));
}

impl Clock {
    pub fn new(horizon: u32) -> Self {
        let never = [0; COPY_ENGINE + 1];
        Self { seen: never, fenced: never, proxied: never, has_fenced: false, horizon, acquired: Acquired::default() }
    }

    pub fn tick(&mut self, warp: usize) {
        self.seen[warp] += 1;
    }

    pub fn join(&mut self, other: &Self) {
        raise(&mut self.seen, &other.seen);
        raise(&mut self.fenced, &other.fenced);
        raise(&mut self.proxied, &other.proxied);
        self.has_fenced |= other.has_fenced;
        self.horizon = self.horizon.max(other.horizon);
        self.acquired.join(&other.acquired);
    }

    pub fn fence(&mut self, warp: usize, beyond_block: bool) {
        self.tick(warp);
        self.has_fenced = true;
        if beyond_block {
            self.fenced = self.seen;
        }
    }

    pub fn proxy_fence(&mut self, warp: usize) {
        self.tick(warp);
        self.proxied = self.seen;
    }
}

/// How many of the releases on each flag are known.
#[derive(Clone, Default)]
struct Acquired(Vec<(usize, usize)>);

impl Acquired {
    fn learn(&mut self, flag: usize, count: usize) {
        match self.0.binary_search_by_key(&flag, |&(flag, _)| flag) {
            Ok(index) => self.0[index].1 = self.0[index].1.max(count),
            Err(index) => self.0.insert(index, (flag, count)),
        }
    }

    fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|&(flag, count)| self.learn(flag, count));
    }

    fn includes(&self, release: &Release) -> bool {
        self.0
            .binary_search_by_key(&release.flag, |&(flag, _)| flag)
            .is_ok_and(|index| release.number < self.0[index].1)
    }
}

/// An atomic or volatile write that followed a fence.
#[derive(Clone)]
struct Release {
    flag: usize,
    /// How many releases on the flag came before.
    number: usize,
    seen: Times,
    fenced: Times,
}

/// A location that has been released on.
struct Flag {
    id: usize,
    releases: usize,
    inherited: Acquired,
}

/// A location: its address, and for shared memory its block.
pub type Location = (u64, u32);

/// Every release of one launch.
#[derive(Default)]
pub struct Releases {
    flags: HashMap<Location, Flag>,
    by_block: HashMap<u32, Vec<Release>>,
}

impl Releases {
    pub fn release(&mut self, location: Location, block: u32, warp: usize, clock: &mut Clock) {
        if clock.has_fenced {
            clock.tick(warp);
            let id = self.flags.len();
            let flag = self.flags.entry(location).or_insert(Flag { id, releases: 0, inherited: Acquired::default() });
            let release = Release { flag: flag.id, number: flag.releases, seen: clock.seen, fenced: clock.fenced };
            self.by_block.entry(block).or_default().push(release);
            flag.releases += 1;
            flag.inherited.join(&clock.acquired);
        }
    }

    pub fn acquire(&self, location: Location, clock: &mut Clock) {
        if let Some(flag) = self.flags.get(&location) {
            clock.acquired.learn(flag.id, flag.releases);
            clock.acquired.join(&flag.inherited);
        }
    }
}

/// A block's copy of the releases that it has needed, by the releasing block.
#[derive(Default)]
pub struct Acquaintances(Vec<(u32, Release)>);

impl Acquaintances {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Whether `clock` has acquired a release that came after what `warp` of `block` did at `time`.
    pub(super) fn orders(
        &mut self,
        releases: &Mutex<Releases>,
        clock: &Clock,
        (block, warp, time): (u32, usize, u32),
        needs_fence: bool,
    ) -> bool {
        let covers = |release: &Release| {
            time < (if needs_fence { &release.fenced } else { &release.seen })[warp] && clock.acquired.includes(release)
        };
        let known = self.0.partition_point(|(other, _)| *other < block);
        if self.0[known..].iter().take_while(|(other, _)| *other == block).any(|(_, release)| covers(release)) {
            return true;
        }
        let releases = releases.lock().unwrap();
        let found = releases.by_block.get(&block).and_then(|all| all.iter().rev().find(|release| covers(release)));
        found.map(|release| self.0.insert(known, (block, release.clone()))).is_some()
    }
}
