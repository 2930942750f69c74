//! Calls a driver library as a program would, in a process that plays a given machine.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs, thread};

use libloading::Library;

// SAFETY: the variable names a driver library.
pub static DRIVER: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new(env::var_os("KILN_DRIVER").unwrap()) }.unwrap());

/// Calls a driver function with word-sized arguments, and gives its `CUresult`.
#[macro_export]
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        let arguments = [$($argument as usize),*];
        let mut words = [0; 11];
        words[..arguments.len()].copy_from_slice(&arguments);
        $crate::cuda::call(stringify!($name), words)
    }};
}

/// Calls a function whose first argument is where its result goes, and gives that result.
#[macro_export]
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = 0usize;
        assert_eq!($crate::call!($name(&raw mut result $(, $argument)*)), 0, stringify!($name));
        result
    }};
}

pub fn call(name: &str, [a, b, c, d, e, f, g, h, i, j, k]: [usize; 11]) -> u32 {
    type Function =
        unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize) -> u32;
    // SAFETY: the tests pass what `cuda.h` asks for, and the C convention ignores further words.
    unsafe { DRIVER.get::<Function>(name).unwrap()(a, b, c, d, e, f, g, h, i, j, k) }
}

pub fn open_context() {
    assert_eq!(call!(cuInit(0)), 0);
    assert_eq!(call!(cuCtxSetCurrent(get!(cuDevicePrimaryCtxRetain(0)))), 0);
}

pub fn function(module: usize, name: &str) -> usize {
    let name = CString::new(name).unwrap();
    get!(cuModuleGetFunction(module, name.as_ptr()))
}

pub fn launch(function: usize, threads: u32, stream: usize, arguments: &[usize]) -> u32 {
    let pointers: Vec<*const usize> = arguments.iter().map(std::ptr::from_ref).collect();
    call!(cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, stream, pointers.as_ptr(), 0))
}

/// The text of a profile in `ci/machines`.
pub fn profile(name: &str) -> String {
    fs::read_to_string(profiles().join(name).with_extension("toml")).unwrap()
}

pub fn profiles() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../machines")
}

/// Runs the calling test again in a process that plays `profile`. In that process, runs `body` and exits.
pub fn play(profile: impl FnOnce() -> String, body: impl FnOnce()) -> Output {
    if env::var_os("KILN_DRIVER").is_some() {
        body();
        std::process::exit(0);
    }
    let (folder, tests) = (tempfile::tempdir().unwrap(), env::current_exe().unwrap());
    let path = folder.path().join("machine.toml");
    fs::write(&path, profile()).unwrap();
    let variables = kiln_machines::stage(&path, &tests.with_file_name("libkiln_simulator.so"), folder.path()).unwrap();
    let test = thread::current().name().unwrap().to_owned();
    Command::new(&tests).args([&test, "--exact", "--nocapture"]).envs(variables).output().unwrap()
}

/// Passes if `body` does on that machine.
pub fn on_machine(profile: impl FnOnce() -> String, body: impl FnOnce()) {
    let output = play(profile, body);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
