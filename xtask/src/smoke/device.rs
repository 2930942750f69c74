//! The devices that this machine has or can play, and running the suite on one.

use std::ffi::{CStr, OsString, c_char, c_int};
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use libloading::Library;
use tempfile::TempDir;

use super::evidence::{Answer, Kind, Run};
use crate::cache::{key, read};
use crate::plan::Cuda;
use crate::platform::Toolchain;
use crate::platform::emulator::{Emulator, Environment, StandIn};
use crate::target::{Architecture, CpuLevel, Target};

const DRIVER: &str = "libcuda.so.1";
const QEMU: [&str; 2] = ["qemu-x86_64-static", "qemu-x86_64"];
/// A suite that takes longer is taken to hang.
const DEADLINE: Duration = Duration::from_secs(900);

pub struct Device {
    pub evidence: Kind,
    pub name: String,
    /// Stands for the device in cache keys, beside its name.
    pub identity: String,
    /// What goes before the suite on its command line, and after it.
    emulator: Vec<String>,
    arguments: Vec<OsString>,
    environment: Environment,
    target: Target,
    /// The profile of a pretend machine, and the simulator that plays it.
    pretence: Option<(PathBuf, PathBuf)>,
}

/// A real GPU.
pub struct Card {
    ordinal: c_int,
    name: String,
    pub architecture: Architecture,
    /// As `cuDriverGetVersion` gives it: 13000 for CUDA 13.0.
    driver: c_int,
}

impl Device {
    fn new(evidence: Kind, name: String, identity: String) -> Self {
        Self {
            evidence,
            name,
            identity,
            emulator: Vec::new(),
            arguments: Vec::new(),
            environment: Vec::new(),
            target: Target::default(),
            pretence: None,
        }
    }

    /// This machine's processor if it has `level`, or else an emulated one.
    pub fn cpus(level: CpuLevel) -> Vec<Self> {
        if level == CpuLevel::Armv8 {
            // The engine asks at run time for extensions, of which the one has none and the other all.
            let model = |name: &str, setting: &str| Self {
                environment: vec![("QEMU_CPU", setting.into())],
                ..Self::new(Kind::Simulated, name.into(), setting.into())
            };
            return vec![model("Cortex-A53", "cortex-a53"), model("every Arm extension", "max,pauth=off,sve=off")];
        }
        if level > CpuLevel::of_host() {
            return Vec::from_iter(Self::emulated(level));
        }
        let facts = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let fact = |name| facts.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1));
        let (model, flags) = (fact("model name").unwrap_or("CPU"), fact("flags").unwrap_or_default());
        let without = |name, feature: &str| Self {
            environment: vec![("KILN_CPU_DISABLE", feature.into())],
            ..Self::new(Kind::Native, name, key(flags))
        };
        // From v3 on, the engine asks at run time for VNNI.
        let other_side =
            (level >= CpuLevel::V3 && flags.contains("vnni")).then(|| without(format!("{model}, VNNI off"), "vnni"));
        [without(model.into(), "")].into_iter().chain(other_side).collect()
    }

    fn emulated(level: CpuLevel) -> Option<Self> {
        let model = match level {
            CpuLevel::V1 => "qemu64",
            CpuLevel::V2 => "Nehalem",
            CpuLevel::V3 => "Haswell",
            CpuLevel::V4 | CpuLevel::Armv8 => return None,
        };
        let (qemu, version) =
            QEMU.iter().find_map(|qemu| Some((qemu, Command::new(qemu).arg("--version").output().ok()?)))?;
        let emulator = vec![qemu.to_string(), "-cpu".into(), format!("{model},check=off")];
        Some(Self { emulator, ..Self::new(Kind::Simulated, format!("QEMU {model}"), key(version.stdout)) })
    }

    /// A card of the variant's own architecture, with a driver for CUDA `driver`.
    pub fn simulated(toolchain: &Toolchain, cuda: &Cuda, driver: &str, threads: usize) -> Result<Self> {
        let (mut stand_in, compute) = (StandIn::build(toolchain)?, cuda.architecture.compute());
        let profile = format!(
            "[driver]\ncuda = \"{driver}\"\n\n\
             [[gpu]]\nname = \"Simulated GPU\"\ncompute = \"{compute}\"\nmemory_mib = 81920\n"
        );
        let cache = &toolchain.workshop.cache;
        let profile = cache.step(&key(&profile), || cache.store(profile.as_bytes()))?;
        stand_in.environment.push(("KILN_SIM_PTX", cache.ptx_folder().into()));
        stand_in.environment.push(("KILN_SIM_THREADS", threads.to_string().into()));
        Ok(Self {
            pretence: Some((cache.path(&profile), stand_in.library)),
            environment: stand_in.environment,
            ..Self::new(Kind::Simulated, format!("compute {compute}, CUDA {driver}"), stand_in.identity)
        })
    }

    /// The same device as another target's files see it. Whatever it was, the evidence is then simulated.
    pub fn under(self, emulator: Option<&Emulator>) -> Self {
        let Some(Emulator { target, name, program, environment }) = emulator else { return self };
        Self {
            evidence: Kind::Simulated,
            name: format!("{}, under {name}", self.name),
            emulator: vec![program.to_string()],
            environment: [environment.clone(), self.environment].concat(),
            target: *target,
            ..self
        }
    }

    /// The same simulated card, with one of the simulator's variables set.
    pub fn with(mut self, variable: &'static str, path: &Path) -> Self {
        self.environment.push((variable, path.into()));
        self
    }

    /// Runs the suite, or one `case` of it, in a process of its own.
    pub fn run(&self, suite: &Path, library: &Path, case: Option<&str>, scratch: TempDir) -> Result<Run> {
        let [answer, complaints] = ["answer", "complaints"].map(|name| scratch.path().join(name));
        // Windows loads no library whose name lacks an extension.
        let named = scratch.path().join(self.target.library());
        symlink(library, &named)?;
        let mut words = self.emulator.iter().map(Path::new).chain([suite, &named]);
        let mut command = Command::new(words.next().expect("the suite is among them"));
        command.args(words).args(&self.arguments).args(case.iter().flat_map(|case| ["--case", case]));
        command.envs(self.environment.clone()).stdin(Stdio::null());
        if let Some((profile, simulator)) = &self.pretence {
            let driver = scratch.path().join(self.target.driver());
            command.envs(kiln_machines::stage_as(profile, simulator, &driver)?).env_remove("CUDA_VISIBLE_DEVICES");
            command.arg("--driver").arg(driver);
        }
        let child = command.stdout(File::create(&answer)?).stderr(File::create(&complaints)?).spawn();
        let (mut child, clock) = (child.context("cannot start the smoke suite")?, Instant::now());
        while child.try_wait()?.is_none() && clock.elapsed() < DEADLINE {
            std::thread::sleep(Duration::from_millis(20));
        }
        let is_late = clock.elapsed() >= DEADLINE;
        child.kill()?;
        let status = child.wait()?;

        let mut answer: Answer = serde_json::from_slice(&read(&answer)?).unwrap_or_default();
        let complaints = String::from_utf8_lossy(&read(&complaints)?).trim().to_owned();
        // A driver's error is only a code, and comes at some later call. The simulator tells the cause on stderr.
        let failure = answer.cases.iter_mut().rev().find_map(|case| case.failure.as_mut());
        if let Some(failure) = failure.filter(|failure| !failure.contains(&complaints)) {
            *failure = format!("{complaints}\n{failure}");
        }
        let ending = if is_late { format!("no end after {} s", DEADLINE.as_secs()) } else { status.to_string() };
        let is_explained = status.success() || answer.cases.iter().any(|case| !case.passed);
        let crash = (!is_explained).then(|| format!("it stopped with {ending}\n{complaints}").trim().to_owned());
        let seconds = clock.elapsed().as_secs_f64();
        Ok(Run { evidence: self.evidence, device: self.name.clone(), seconds, crash, answer })
    }
}

impl Card {
    /// One card of each architecture that this machine has. A pretend machine has none.
    pub fn all() -> Vec<Self> {
        let is_real = std::env::var_os("KILN_SIM_MACHINE").is_none();
        // SAFETY: the library of this name is NVIDIA's driver.
        let mut cards = is_real.then(|| unsafe { Self::ask_driver() }).flatten().unwrap_or_default();
        cards.sort_by_key(|card| card.architecture);
        cards.dedup_by_key(|card| card.architecture);
        cards
    }

    unsafe fn ask_driver() -> Option<Vec<Self>> {
        let library = Box::leak(Box::new(unsafe { Library::new(DRIVER) }.ok()?));
        macro_rules! call {
            ($name:literal, $($argument:expr => $type:ty),*) => {
                (unsafe { library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name).ok()?($($argument),*) } == 0)
                    .then_some(())?
            };
        }
        let (mut count, mut driver) = (0, 0);
        call!("cuInit", 0 => u32);
        call!("cuDriverGetVersion", &mut driver => *mut c_int);
        call!("cuDeviceGetCount", &mut count => *mut c_int);
        let describe = |ordinal| {
            let (mut device, mut major, mut minor, mut name) = (0, 0, 0, [0u8; 256]);
            call!("cuDeviceGet", &mut device => *mut c_int, ordinal => c_int);
            call!("cuDeviceGetName", name.as_mut_ptr().cast() => *mut c_char, 255 => c_int, device => c_int);
            call!("cuDeviceGetAttribute", &mut major => *mut u32, 75 => c_int, device => c_int);
            call!("cuDeviceGetAttribute", &mut minor => *mut u32, 76 => c_int, device => c_int);
            let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into();
            Some(Self { ordinal, name, architecture: Architecture(major * 10 + minor), driver })
        };
        Some((0..count).filter_map(describe).collect())
    }

    /// Whether its driver loads what a toolkit of this major version compiles.
    pub fn accepts(&self, toolkit: u64) -> bool {
        self.driver as u64 / 1000 >= toolkit
    }

    pub fn device(&self, evidence: Kind) -> Device {
        let name = format!("{}, CUDA {}.{}", self.name, self.driver / 1000, self.driver % 1000 / 10);
        let arguments = ["--driver", DRIVER, "--device", &self.ordinal.to_string()].map(OsString::from).into();
        Device { arguments, ..Device::new(evidence, name, self.architecture.to_string()) }
    }
}
