//! Runs as many jobs at once as the cores and memory of this process allow, cargo's included.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;

/// Room for one cicc, ptxas, rustc or smoke run.
const BYTES_PER_JOB: u64 = 1 << 30;

pub struct Jobs {
    count: usize,
    tokens: jobserver::Client,
}

impl Jobs {
    pub fn fitting_this_process() -> Result<Self> {
        let by_memory = usable_memory(Path::new("/")).map_or(usize::MAX, |bytes| (bytes / BYTES_PER_JOB) as usize);
        let count = thread::available_parallelism()?.get().min(by_memory).max(1);
        Ok(Self { count, tokens: jobserver::Client::new(count)? })
    }

    /// How many threads each of `jobs` jobs may use without crowding the others.
    pub fn threads_each(&self, jobs: usize) -> usize {
        self.count.div_ceil(jobs)
    }

    /// Makes a cargo command take its further jobs from this pool.
    pub fn share_with(&self, cargo: &mut Command) {
        self.tokens.configure(cargo);
    }

    /// Runs `work` as one job. It must not wait for other jobs.
    pub fn one<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let _token = self.tokens.acquire()?;
        work()
    }

    /// Runs `work` on each item, and returns the results in order. No job starts after one has failed.
    pub fn map<T: Sync, R: Send>(&self, items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
        let next = AtomicUsize::new(0);
        let results = Mutex::new(Vec::new());
        let worker = || {
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && let Some(item) = items.get(index)
            {
                let result = self.one(|| work(item));
                if result.is_err() {
                    next.store(items.len(), Ordering::Relaxed);
                }
                results.lock().unwrap().push((index, result));
            }
        };
        thread::scope(|scope| (0..self.count.min(items.len())).for_each(|_| drop(scope.spawn(worker))));
        let mut results = results.into_inner().unwrap();
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

/// The least of the machine's available memory and the limits of this process's control groups.
fn usable_memory(root: &Path) -> Option<u64> {
    let text = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let (machine, groups) = (text("proc/meminfo".as_ref()), text("proc/self/cgroup".as_ref()));
    let kib = machine.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.split_whitespace().next());
    let limit_files = groups.lines().filter_map(|line| line.split_once(":/")).flat_map(|(_, group)| {
        Path::new(group).ancestors().flat_map(|group| {
            let (version_2, version_1) = (Path::new("sys/fs/cgroup"), Path::new("sys/fs/cgroup/memory"));
            [version_2.join(group).join("memory.max"), version_1.join(group).join("memory.limit_in_bytes")]
        })
    });
    let limits = limit_files.filter_map(|file| text(&file).trim().parse().ok());
    limits.chain(kib.and_then(|kib| kib.parse().ok()).map(|kib: u64| kib * 1024)).min()
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;
    use crate::cache::write;

    #[test]
    fn a_parent_group_limits_memory() {
        let root = tempfile::tempdir().unwrap();
        let put = |path: &str, text: &str| write(&root.path().join(path), text.as_bytes()).unwrap();
        put("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n");
        put("proc/self/cgroup", "0::/runner/job\n");
        put("sys/fs/cgroup/runner/job/memory.max", "max\n");
        assert_eq!(usable_memory(root.path()), Some(8_192_000));
        put("sys/fs/cgroup/runner/memory.max", "4096\n");
        assert_eq!(usable_memory(root.path()), Some(4096));
    }

    #[test]
    fn results_keep_their_order_and_the_first_failure_wins() {
        let jobs = Jobs::fitting_this_process().unwrap();
        let items: Vec<u32> = (0..100).collect();
        assert_eq!(jobs.map(&items, |item| Ok(*item)).unwrap(), items);
        let failure = jobs.map(&items, |item| if *item < 7 { Ok(()) } else { bail!("item {item}") }).unwrap_err();
        assert_eq!(failure.to_string(), "item 7");
    }
}
