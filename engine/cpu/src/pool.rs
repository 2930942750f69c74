//! The threads that share each stage's tasks.
//!
//! Tasks are claimed, in ever smaller runs, and never assigned. A stage ends when its tasks are done, so it does not
//! wait for a thread that has lost its core to another program, unless that thread is holding a task.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How long a thread spins before it sleeps: longer than the gaps within a token, and short for the scheduler.
const SPIN: Duration = Duration::from_micros(150);

/// Threads that each own a scratch `S`. The caller is one of them.
pub struct Pool<S> {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: S,
}

/// Runs some of a stage's tasks, which are numbered from the last.
type Stage<'a, S> = &'a (dyn Fn(Range<usize>, &mut S) + Sync);

#[derive(Default)]
struct Shared {
    threads: usize,
    /// Points to a [`Stage`] for as long as it has unfinished tasks.
    stage: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    closing: AtomicBool,
    started: Signal,
    finished: Signal,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl<S: Default + 'static> Pool<S> {
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared { threads, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), scratch: S::default() };
        for _ in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker = thread::Builder::new().name("kiln-cpu".into()).spawn(move || shared.serve(S::default()));
            pool.workers.push(worker.with_context(|| format!("cannot start {threads} threads"))?);
        }
        Ok(pool)
    }

    /// Does `work` on each of `tasks`. Neighbours mostly go to the same thread, in order.
    pub fn for_each<T: Send>(&mut self, tasks: impl IntoIterator<Item = T>, work: impl Fn(&mut T, &mut S) + Sync) {
        let mut tasks: Vec<T> = tasks.into_iter().collect();
        let (count, first) = (tasks.len(), AtomicPtr::new(tasks.as_mut_ptr()));
        self.run(count, &|claimed, scratch| {
            for index in count - claimed.end..count - claimed.start {
                // SAFETY: each task is claimed once, and `run` returns only when all are done.
                work(unsafe { &mut *first.load(Relaxed).add(index) }, scratch);
            }
        });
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
            return stage(0..count, &mut self.scratch);
        }
        let shared = &*self.shared;
        shared.stage.store((&raw const stage).cast_mut().cast(), SeqCst);
        shared.unfinished.store(count, SeqCst);
        shared.unclaimed.store(count, SeqCst);
        shared.started.raise();
        shared.work(&mut self.scratch);
        shared.finished.wait(|| shared.unfinished.load(SeqCst) == 0);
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
    fn serve<S>(&self, mut scratch: S) {
        while !self.closing.load(SeqCst) {
            self.work(&mut scratch);
            self.started.wait(|| self.unclaimed.load(SeqCst) > 0 || self.closing.load(SeqCst));
        }
    }

    /// Claims and runs tasks until none is left.
    fn work<S>(&self, scratch: &mut S) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        while let Ok(left) = self.unclaimed.fetch_update(SeqCst, SeqCst, |left| (left > 0).then(|| left - share(left)))
        {
            // SAFETY: the tasks just claimed are unfinished, so `run` is still waiting, with their stage on its stack.
            let stage = unsafe { *self.stage.load(SeqCst).cast::<Stage<S>>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| stage(left - share(left)..left, scratch))) {
                *self.panic.lock().unwrap() = Some(panic);
            }
            if self.unfinished.fetch_sub(share(left), SeqCst) == share(left) {
                self.finished.raise();
            }
        }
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
    fn wait(&self, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while !ready() {
            if start.elapsed() > SPIN {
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
                thread::sleep(4 * SPIN);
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
                thread::sleep(SPIN);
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
