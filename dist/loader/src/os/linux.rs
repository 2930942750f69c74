//! The loader on Linux.

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::fs::{self, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use super::Effort;

/// The two-way stream between a host and its worker.
pub type Channel = std::os::unix::net::UnixStream;

/// The driver's library. Plain `libcuda.so` is for linking, and is often a toolkit's stub.
const DRIVER_LIBRARY: &str = "libcuda.so.1";

/// Where drivers live that the system's own search may miss, or find only behind an impostor.
const DRIVER_FOLDERS: [&str; 9] = [
    "/usr/lib/wsl/lib",
    "/run/opengl-driver/lib",
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu/nvidia",
    "/usr/lib64",
    "/usr/lib",
];

/// The driver libraries to try, best first. The bare name stands for the system's own search.
pub fn driver_libraries() -> Vec<PathBuf> {
    let folders = library_path().into_iter().chain(DRIVER_FOLDERS.map(PathBuf::from));
    let files = folders.map(|folder| folder.join(DRIVER_LIBRARY)).filter(|file| file.is_file());
    [DRIVER_LIBRARY.into()].into_iter().chain(files).collect()
}

/// `LD_LIBRARY_PATH` without its empty and relative entries, which mean the working directory.
fn library_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}

/// The file that holds the loaded code at `address`.
pub fn library_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success its name is a C string that the dynamic loader owns.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    }?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

/// The default of `KILN_HOME`.
pub fn state_folder() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("kiln"))
}

/// Figures that change when a file is written to or replaced.
pub fn stamp(file: &Metadata) -> [u64; 4] {
    [file.ino(), file.len(), file.mtime() as u64, file.mtime_nsec() as u64]
}

/// The bytes of memory that can be had without swapping, within the limits of this process's control groups.
pub fn available_memory() -> u64 {
    let number = |file: PathBuf, key: &str| -> Option<u64> {
        fs::read_to_string(file)
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
    };
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    // Cached files count against a group too, but make way.
    let left = |root: &str, marker: &str, limit: &str, used: &str| {
        let own = Path::new(root).join(groups.lines().find_map(|line| Some(line.split_once(marker)?.1)).unwrap_or(""));
        let of = |group: &Path| {
            Some(number(group.join(limit), "")?.saturating_sub(number(group.join("memory.stat"), used)?))
        };
        own.ancestors().filter_map(of).min()
    };
    let system = number("/proc/meminfo".into(), "MemAvailable:").map(|kib| kib << 10);
    let second = left("/sys/fs/cgroup", "0::/", "memory.max", "anon ");
    let first = left("/sys/fs/cgroup/memory", ":memory:/", "memory.limit_in_bytes", "total_rss ");
    [system, second, first].into_iter().flatten().min().unwrap_or(u64::MAX)
}

/// Starts this program again with `argument`, behind the words of `launcher` if there are any.
///
/// The worker has a process group of its own, so Ctrl-C at the terminal does not reach it, and whatever a
/// library prints in it goes to stderr.
pub fn spawn_worker(launcher: &[String], argument: &str) -> io::Result<(Child, Channel)> {
    // Unlike the program's path, this link outlasts an upgrade that replaces the file.
    const THIS_PROGRAM: &str = "/proc/self/exe";
    let mut command = Command::new(launcher.first().map_or(THIS_PROGRAM, String::as_str));
    match launcher {
        [] => command.arg0(env::current_exe()?),
        [_, arguments @ ..] => command.args(arguments).arg(env::current_exe()?),
    };
    let (ours, theirs) = Channel::pair()?;
    command.arg(argument).stdin(OwnedFd::from(theirs)).stdout(io::stderr()).process_group(0);
    command.env("LD_LIBRARY_PATH", env::join_paths(library_path()).map_err(io::Error::other)?);
    Ok((command.spawn()?, ours))
}

/// Settles this process in as a worker, and returns its end of the channel.
pub fn attach_to_host() -> io::Result<Channel> {
    // SAFETY: neither call touches memory but the constant name.
    unsafe {
        libc::prctl(libc::PR_SET_NAME, c"kiln-worker".as_ptr());
        // Outside the terminal's process group, writing to stderr could otherwise stop the worker.
        libc::signal(libc::SIGTTOU, libc::SIG_IGN);
    }
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Ends this process without running exit handlers, in which a hung driver would hang again.
pub fn exit_now() -> ! {
    // SAFETY: always allowed.
    unsafe { libc::_exit(0) }
}

pub fn effort(process: &Child) -> Effort {
    let read = |file: &str| fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap_or_default();
    let (stat, io) = (read("stat"), read("io"));
    // User and system time, in hundredths of a second, are the 12th and 13th fields after the name.
    let fields = stat.rsplit_once(')').unwrap_or_default().1.split_whitespace();
    let hundredths: u64 = fields.skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum();
    let bytes_read = io.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok());
    Effort { cpu: Duration::from_millis(10 * hundredths), bytes_read: bytes_read.unwrap_or(0) }
}
