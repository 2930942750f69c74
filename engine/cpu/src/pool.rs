//! The threads that share each stage's tasks.
//!
//! Each thread is dealt a range of neighbouring tasks, so that it streams through memory. One that runs out steals half
//! of what another has left. A stage ends when its tasks are done, so it does not wait for a thread that has lost its
//! core to another program, unless that thread is in the middle of a task.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How long a thread spins for the end of a stage. A straggler may have lost its core, and can have a sleeper's.
const SPIN_WITHIN: Duration = Duration::from_micros(100);

/// How long it spins for the next stage: long enough for sampling, or for a GPU's part of a token.
const SPIN_BETWEEN: Duration = Duration::from_millis(2);

/// Threads that each own a scratch `S`. The caller is one of them.
pub struct Pool<S> {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: S,
}

/// Runs one of a stage's tasks.
type Stage<'a, S> = &'a (dyn Fn(usize, &mut S) + Sync);

#[derive(Default)]
struct Shared {
    /// One for each thread, the caller's first.
    hands: Vec<Apart<Hand>>,
    /// Points to a [`Stage`] for as long as it has unfinished tasks.
    stage: AtomicPtr<()>,
    /// How many have been started.
    stages: AtomicUsize,
    unfinished: Apart<AtomicUsize>,
    closing: AtomicBool,
    started: Signal,
    finished: Signal,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// A value that shares its pair of cache lines with no other.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// The tasks that a thread has yet to start.
#[derive(Default)]
struct Hand {
    /// Filled only by the caller.
    dealt: Tasks,
    /// Filled only by the hand's own thread.
    stolen: Tasks,
}

/// A range, with its start in the low half and its end in the high.
#[derive(Default)]
struct Tasks(AtomicU64);

impl<S: Default + 'static> Pool<S> {
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared { hands: (0..threads).map(|_| Apart::default()).collect(), ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), scratch: S::default() };
        for own in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker = thread::Builder::new().name("kiln-cpu".into()).spawn(move || shared.serve(own, S::default()));
            pool.workers.push(worker.with_context(|| format!("cannot start {threads} threads"))?);
        }
        Ok(pool)
    }

    /// Does `work` on each of `tasks`. Neighbours mostly go to the same thread, in order.
    pub fn for_each<T: Send>(&mut self, tasks: impl IntoIterator<Item = T>, work: impl Fn(&mut T, &mut S) + Sync) {
        let mut tasks: Vec<T> = tasks.into_iter().collect();
        let (count, first) = (tasks.len(), AtomicPtr::new(tasks.as_mut_ptr()));
        // SAFETY: each task is started once, and `run` returns only when all are done.
        self.run(count, &|index, scratch| work(unsafe { &mut *first.load(Relaxed).add(index) }, scratch));
    }

    /// As [`Pool::for_each`], for work that can fail. After a failure, the remaining tasks are skipped.
    pub fn try_for_each<T: Send>(
        &mut self,
        tasks: impl IntoIterator<Item = T>,
        work: impl Fn(&mut T, &mut S) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut failure = std::sync::OnceLock::new();
        self.for_each(tasks, |task, scratch| {
            if failure.get().is_none()
                && let Err(error) = work(task, scratch)
            {
                failure.get_or_init(|| error);
            }
        });
        failure.take().map_or(Ok(()), Err)
    }

    fn run(&mut self, count: usize, stage: Stage<S>) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(|task| stage(task, &mut self.scratch));
        }
        let shared = &*self.shared;
        shared.stage.store((&raw const stage).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(count, Relaxed);
        let edge = |thread: usize| (thread * count).div_ceil(shared.hands.len());
        for (thread, Apart(hand)) in shared.hands.iter().enumerate() {
            hand.dealt.fill(edge(thread)..edge(thread + 1));
        }
        shared.stages.fetch_add(1, SeqCst);
        shared.started.raise();
        shared.work(0, &mut self.scratch);
        shared.finished.wait(|| shared.is_finished(), |spun| spun < SPIN_WITHIN);
        let panic = shared.panic.lock().unwrap().take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl<S> Drop for Pool<S> {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.started.raise();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn is_finished(&self) -> bool {
        self.unfinished.0.load(SeqCst) == 0
    }

    fn serve<S>(&self, own: usize, mut scratch: S) {
        while !self.closing.load(SeqCst) {
            let seen = self.stages.load(SeqCst);
            self.work(own, &mut scratch);
            let patient = |spun| spun < SPIN_WITHIN || (spun < SPIN_BETWEEN && self.is_finished());
            self.started.wait(|| self.stages.load(SeqCst) != seen || self.closing.load(SeqCst), patient);
        }
    }

    /// Runs the thread's own tasks, and then those that it can steal.
    fn work<S>(&self, own: usize, scratch: &mut S) {
        let (before, [Apart(hand), after @ ..]) = self.hands.split_at(own) else { unreachable!("it has a hand") };
        loop {
            let mut done = 0;
            while let Some(task) = hand.dealt.take_first().or_else(|| hand.stolen.take_first()) {
                // SAFETY: that task is unfinished, so `run` is still waiting, with its stage on its stack.
                let stage = unsafe { *self.stage.load(Relaxed).cast::<Stage<S>>() };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| stage(task, scratch))) {
                    *self.panic.lock().unwrap() = Some(panic);
                }
                done += 1;
            }
            if done > 0 && self.unfinished.0.fetch_sub(done, SeqCst) == done {
                return self.finished.raise();
            }
            let mut others = after.iter().chain(before).flat_map(|Apart(other)| [&other.dealt, &other.stolen]);
            let Some(stolen) = others.find_map(Tasks::take_last_half) else { return };
            hand.stolen.fill(stolen);
        }
    }
}

impl Tasks {
    fn pack(range: Range<usize>) -> u64 {
        range.start as u64 | (range.end as u64) << 32
    }

    fn unpack(bits: u64) -> Range<usize> {
        bits as u32 as usize..(bits >> 32) as usize
    }

    /// Only when there are none left.
    fn fill(&self, range: Range<usize>) {
        self.0.store(Self::pack(range), Release);
    }

    /// Leaves only the tasks that `keep` picks, if there are any to pick from, and returns those that there were.
    fn shrink(&self, keep: impl Fn(Range<usize>) -> Range<usize>) -> Option<Range<usize>> {
        let kept = |bits| Some(Self::unpack(bits)).filter(|tasks| !tasks.is_empty()).map(&keep).map(Self::pack);
        self.0.fetch_update(SeqCst, SeqCst, kept).ok().map(Self::unpack)
    }

    fn take_first(&self) -> Option<usize> {
        self.shrink(|tasks| tasks.start + 1..tasks.end).map(|tasks| tasks.start)
    }

    fn take_last_half(&self) -> Option<Range<usize>> {
        let middle = |tasks: &Range<usize>| tasks.start.midpoint(tasks.end);
        self.shrink(|tasks| tasks.start..middle(&tasks)).map(|tasks| middle(&tasks)..tasks.end)
    }
}

/// Tells threads that a condition, which they test for themselves, has come true. It costs one load if none sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    alarm: Condvar,
}

impl Signal {
    /// Spins for as long as it is `patient`, given the time so far, and then sleeps.
    fn wait(&self, ready: impl Fn() -> bool, patient: impl Fn(Duration) -> bool) {
        let start = Instant::now();
        while !ready() {
            if !patient(start.elapsed()) {
                self.sleepers.fetch_add(1, SeqCst);
                drop(self.alarm.wait_while(self.lock.lock().unwrap(), |()| !ready()));
                self.sleepers.fetch_sub(1, SeqCst);
                return;
            }
            std::hint::spin_loop();
        }
    }

    fn raise(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A sleeper that tested too early holds the lock until it is really asleep.
            drop(self.lock.lock());
            self.alarm.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = Pool::<()>::new(4).unwrap();
        let mut runs = [0; 100];
        for round in 0..1000 {
            pool.for_each(&mut runs[..=round % 100], |runs, ()| **runs += 1);
            if round % 50 == 0 {
                thread::sleep(2 * SPIN_BETWEEN);
            }
        }
        assert!(runs.into_iter().eq((1..=100).rev().map(|rounds| 10 * rounds)));
    }

    #[test]
    fn tasks_run_at_the_same_time_and_idle_workers_sleep() {
        let mut pool = Pool::<()>::new(3).unwrap();
        let meeting = std::sync::Barrier::new(3);
        for _ in 0..2 {
            pool.for_each(0..3, |_, ()| _ = meeting.wait());
            while pool.shared.started.sleepers.load(SeqCst) < 2 {
                thread::sleep(SPIN_WITHIN);
            }
        }
    }

    #[test]
    fn errors_and_panics_reach_the_caller_and_leave_the_pool_usable() {
        let mut pool = Pool::<()>::new(3).unwrap();
        let panicking = AssertUnwindSafe(|| pool.for_each(0..50, |&mut task, ()| assert_ne!(task, 31)));
        assert!(catch_unwind(panicking).is_err());
        let failing = pool.try_for_each(0..50, |&mut task, ()| (task != 17).then_some(()).context("task 17"));
        assert_eq!(failing.unwrap_err().to_string(), "task 17");
        pool.try_for_each(0..50, |_, ()| Ok(())).unwrap();
    }
}
