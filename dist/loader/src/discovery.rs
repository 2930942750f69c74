//! The search for a driver that lists cards. Each library is tried in a worker of its own.

use std::path::{Path, PathBuf};

use crate::device::Device;
use crate::failure::Failure;
use crate::link::Link;
use crate::loader::Options;
use crate::notice::{Notice, Problem};
use crate::os;
use crate::probe::{NEVER, Probe};
use crate::protocol::{Driver, Reply, Request};

pub struct Search {
    /// Best first. Empty if no GPU is wanted.
    libraries: Vec<PathBuf>,
    /// The worker that is already trying the first library.
    early: Option<Link>,
}

/// What the search found.
#[derive(Default)]
pub struct Discovery {
    /// The library that works, or else the first that loaded.
    pub driver: Option<Driver>,
    /// The first has the worker that started the driver.
    pub gpus: Vec<Device>,
    pub problems: Vec<Problem>,
}

impl Search {
    pub fn begin(probe: &Probe) -> Result<Self, Failure> {
        let libraries = match &probe.settings.driver {
            _ if !probe.allows_gpu() || probe.settings.gpus_hidden() => Vec::new(),
            Some(library) => vec![library.clone()],
            None => os::driver_libraries(),
        };
        let early = libraries.first().map(|library| start_driver(library, probe)).transpose()?;
        Ok(Self { libraries, early })
    }

    pub fn finish(mut self, probe: &Probe) -> Result<Discovery, Failure> {
        let (mut found, mut tried) = (Discovery::default(), Vec::new());
        let wait = probe.wait("the NVIDIA driver to start".into(), &NEVER);
        for library in &self.libraries {
            // A bare name is not a file: it stands for the system's search.
            let mut file = library.is_absolute().then(|| dunce::canonicalize(library).ok()).flatten();
            if tried.contains(&file) {
                continue;
            }
            let mut link = self.early.take().map_or_else(|| start_driver(library, probe), Ok)?;
            let mut loaded = None;
            let failure = loop {
                match link.receive(&wait) {
                    Ok(Reply::Driver(driver)) => loaded = Some(driver),
                    Ok(Reply::Cards(cards)) => {
                        let (driver, mut link) = (loaded.expect("the driver comes first"), Some(link));
                        let gpu = |ordinal| Device::gpu(driver.clone(), ordinal, link.take());
                        let gpus = chosen(cards, &probe.options)?.into_iter().map(gpu).collect();
                        return Ok(Discovery { driver: Some(driver), gpus, ..found });
                    }
                    Ok(_) => unreachable!("a driver's start has no other replies"),
                    Err(failure) => break failure,
                }
            };
            if let Some(driver) = loaded {
                file = Some(driver.file.clone().into());
                found.driver.get_or_insert(driver);
            } else if file.is_none() && matches!(failure, Failure::NoDriver(_)) {
                // Nothing is there, or the search met a file that is tried under its own name next.
                continue;
            }
            let subject = format!("the NVIDIA driver {} is not used", file.as_ref().unwrap_or(library).display());
            probe.raise(&mut found.problems, Problem::of(&subject, &failure, &probe.settings));
            // Another library would reach the same kernel module, and hang as well.
            if matches!(failure, Failure::Hung(_)) {
                break;
            }
            tried.push(file);
        }
        match self.libraries.first() {
            Some(library) if found.problems.is_empty() => probe.raise(&mut found.problems, Problem::no_driver(library)),
            None if probe.allows_gpu() => (probe.notify)(Notice::GpusHidden),
            _ => {}
        }
        Ok(found)
    }
}

/// The ordinals of those among `cards` that may be used.
fn chosen(cards: u32, Options { gpus, gpu_memory, .. }: &Options) -> Result<Vec<u32>, Failure> {
    let chosen = if gpus.is_empty() { (0..cards).collect() } else { gpus.clone() };
    let repeated = |&(index, gpu): &(usize, &u32)| gpus[..index].contains(gpu);
    Err(Failure::Invalid(if let Some(gpu) = gpus.iter().find(|&&gpu| gpu >= cards) {
        format!("--gpus names GPU {gpu}, and the driver's last is GPU {}", cards - 1)
    } else if let Some((_, gpu)) = gpus.iter().enumerate().find(repeated) {
        format!("--gpus names GPU {gpu} twice")
    } else if gpu_memory.len() > chosen.len() {
        format!("--gpu-memory has {} sizes, which is more than there are GPUs to use", gpu_memory.len())
    } else {
        return Ok(chosen);
    }))
}

/// A new worker that has been told to start a driver.
fn start_driver(library: &Path, probe: &Probe) -> Result<Link, Failure> {
    let mut link = Link::spawn(&probe.settings)?;
    // A worker that cannot hear this is found out by the wait for its reply.
    _ = link.send(Request::StartDriver { library: library.into() }, &probe.wait(String::new(), &NEVER));
    Ok(link)
}
