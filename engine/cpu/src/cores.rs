//! How many threads are worth running.

/// The physical cores that the process may use: hyperthreads share their core's vector units, and add nothing.
pub fn usable() -> usize {
    // This heeds the affinity mask and any cgroup quota, but counts hyperthreads.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    physical().unwrap_or(allowed).clamp(1, allowed)
}

#[cfg(target_os = "linux")]
fn physical() -> Option<usize> {
    // SAFETY: an all-zero set is empty, the call writes no more than its size, and each index is within it.
    let allowed: Vec<_> = unsafe {
        let mut set = std::mem::zeroed();
        let known = libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0;
        known.then(|| (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect())?
    };
    let siblings = |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    Some(allowed.into_iter().map(siblings).collect::<Option<std::collections::HashSet<_>>>()?.len())
}

#[cfg(not(target_os = "linux"))]
fn physical() -> Option<usize> {
    Some(num_cpus::get_physical())
}
