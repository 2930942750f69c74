//! Sets up a process to find the stand-in driver in place of the real one.

use std::ffi::OsString;
use std::io::Write;
use std::path::{self, Path};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::{Machine, Version};

/// The stand-in's functions that older drivers lack, each with the version that brought it.
const NEWER_FUNCTIONS: [(&str, Version); 11] = [
    ("cuDeviceGetUuid", Version(9, 2)),
    ("cuGraphDestroy", Version(10, 0)),
    ("cuGraphExecDestroy", Version(10, 0)),
    ("cuGraphLaunch", Version(10, 0)),
    ("cuStreamEndCapture", Version(10, 0)),
    ("cuStreamBeginCapture_v2", Version(10, 1)),
    ("cuDevicePrimaryCtxRelease_v2", Version(11, 0)),
    ("cuGraphUpload", Version(11, 1)),
    ("cuDeviceGetUuid_v2", Version(11, 4)),
    ("cuGraphInstantiateWithFlags", Version(11, 4)),
    ("cuLaunchKernelEx", Version(11, 6)),
];

/// The first driver that has a function.
pub fn first_version(function: &str) -> Version {
    NEWER_FUNCTIONS.iter().find(|(name, _)| *name == function).map_or(Version(0, 0), |&(_, version)| version)
}

/// Installs the machine's driver, if it has one, as `folder/libcuda.so.1`, and gives the variables to set.
pub fn stage(profile: &Path, simulator: &Path, folder: &Path) -> Result<Vec<(OsString, OsString)>> {
    stage_as(profile, simulator, &folder.join("libcuda.so.1"))
}

/// The same under any name. The file is a copy of the `simulator` library in which functions newer than that driver
/// cannot be found.
pub fn stage_as(profile: &Path, simulator: &Path, installed: &Path) -> Result<Vec<(OsString, OsString)>> {
    let (machine, installed) = (Machine::read(profile)?, path::absolute(installed)?);
    let folder = installed.parent().context("a driver is a file")?.to_owned();
    if let Some(driver) = machine.driver {
        let mut library = fs::read(simulator).with_context(|| format!("cannot read {}", simulator.display()))?;
        for (name, _) in NEWER_FUNCTIONS.iter().filter(|(_, version)| *version > driver.cuda) {
            let entry = format!("\0{name}\0");
            let places = library.windows(entry.len()).enumerate().filter(|(_, window)| *window == entry.as_bytes());
            let ends: Vec<_> = places.map(|(start, _)| start + name.len()).collect();
            ensure!(!ends.is_empty(), "the simulator does not export {name}");
            // Only the last letter changes, since Windows needs the names to stay in order.
            ends.into_iter().for_each(|end| library[end] -= 1);
        }
        // Another process may have the file mapped, and the loader takes a new file for a new driver.
        if !fs::read(&installed).is_ok_and(|present| present == library) {
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(&library)?;
            file.persist(&installed).with_context(|| format!("cannot write {}", installed.display()))?;
        }
    }
    let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let search_path = env::join_paths([folder].into_iter().chain(inherited.iter().flat_map(env::split_paths)))?;
    let own = [
        ("LD_LIBRARY_PATH", search_path),
        ("KILN_DRIVER", installed.into()),
        ("KILN_SIM_MACHINE", path::absolute(profile)?.into()),
    ];
    let own = own.into_iter().map(|(name, value)| (name.into(), value));
    Ok(own.chain(machine.env.into_iter().map(|(name, value)| (name.into(), value.into()))).collect())
}
