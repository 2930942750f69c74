//! Loads a module: finds a cubin's PTX, and refuses what this card and driver could not run.

use std::collections::HashMap;
use std::ffi::CStr;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use anyhow::Context;
use kiln_machines::Version;
use kiln_ptx::{Kernel, Module, Target};
use object::LittleEndian;
use object::elf::{ELFMAG, FileHeader64};
use sha2::{Digest, Sha256};

use crate::card::{Card, Handle, LoadedModule};
use crate::driver;
use crate::status::{Error, Result};

/// The CUDA major version that brought a module's PTX version: PTX 8 came with CUDA 12.
pub fn toolkit_major(module: &Module) -> u32 {
    module.version.0 + 4
}

/// A cubin's bytes, which end with its tables of sections and segments, and the architecture that it names.
unsafe fn cubin<'a>(image: *const u8) -> (&'a [u8], u32) {
    let header = unsafe { image.cast::<FileHeader64<LittleEndian>>().read_unaligned() };
    let end = |offset: u64, count: u16, size: u16| offset as usize + usize::from(count) * usize::from(size);
    let order = LittleEndian;
    let sections = end(header.e_shoff.get(order), header.e_shnum.get(order), header.e_shentsize.get(order));
    let segments = end(header.e_phoff.get(order), header.e_phnum.get(order), header.e_phentsize.get(order));
    let architecture = header.e_flags.get(order) >> if header.e_ident.abi_version >= 8 { 8 } else { 0 } & 0xff;
    (unsafe { std::slice::from_raw_parts(image, sections.max(segments)) }, architecture)
}

fn recorded_ptx(hash: &str) -> anyhow::Result<String> {
    let path = Path::new(&env::var_os("KILN_SIM_PTX").context("KILN_SIM_PTX is not set")?).join(format!("{hash}.ptx"));
    fs::read_to_string(&path).with_context(|| format!("this cubin's PTX is not at {}", path.display()))
}

/// Has a line appended to `log` for each instruction that the kernel runs: its name, and the offset in the PTX.
fn log_reach(kernel: &mut Kernel, log: &Path) -> anyhow::Result<()> {
    let file = fs::File::options().append(true).create(true).open(log);
    let file = Arc::new(file.with_context(|| format!("cannot write {}", log.display()))?);
    let name = Arc::<str>::from(kernel.name.as_str());
    kernel.watch(move |offset| (&*file).write_all(format!("{name} {offset}\n").as_bytes()).expect("the log has room"));
    Ok(())
}

impl Card {
    /// # Safety
    /// `image` is a whole cubin, or PTX text that ends with a zero.
    pub unsafe fn load(&mut self, image: *const u8) -> Result<Handle> {
        let text = unsafe { CStr::from_ptr(image.cast()) };
        let cubin = text.to_bytes().starts_with(&ELFMAG).then(|| unsafe { cubin(image) });
        let hash = format!("{:x}", Sha256::digest(cubin.map_or(text.to_bytes(), |(bytes, _)| bytes)));
        let loaded = if let Some(index) = self.unloaded.iter().position(|loaded| loaded.hash == hash) {
            self.unloaded[index].module.reset(&mut self.gpu.memory)?;
            self.unloaded.swap_remove(index)
        } else {
            let ptx = if cubin.is_some() { recorded_ptx(&hash) } else { Ok(text.to_string_lossy().into_owned()) };
            let module = ptx.and_then(|ptx| Module::load(ptx, &mut self.gpu.memory));
            let module = module.map_err(|error| Error::INVALID_IMAGE.because(error))?;
            self.admit(&module, cubin.map(|(_, architecture)| architecture))?;
            LoadedModule { hash, module, kernels: HashMap::new() }
        };
        Ok(self.modules.add(loaded))
    }

    fn admit(&self, module: &Module, assembled_for: Option<u32>) -> Result {
        let (card, driver) = (self.profile.compute, driver::profile()?.cuda);
        let target = Target { architecture: assembled_for.unwrap_or(module.target.architecture), ..module.target };
        let wanted = Version(target.architecture / 10, target.architecture % 10);
        // Jetson parts are not promised to run desktop cubins.
        let embedded = [Version(5, 3), Version(6, 2), Version(7, 2), Version(8, 7)].contains(&card);
        let fits = match assembled_for {
            Some(_) if !target.specific && !embedded => card.0 == wanted.0 && card.1 >= wanted.1,
            None if !target.specific => card >= wanted,
            _ => card == wanted,
        };
        if !fits {
            return Err(Error::NO_BINARY_FOR_GPU.because(format!("code for {target} cannot run on compute {card}")));
        }
        // A cubin needs a driver of its toolkit's major version, and PTX one of its very version.
        let needed = Version(toolkit_major(module), if assembled_for.is_some() { 0 } else { module.version.1 });
        if driver < needed {
            let error = if assembled_for.is_some() { Error::INVALID_IMAGE } else { Error::UNSUPPORTED_PTX_VERSION };
            return Err(error.because(format!("code from CUDA {needed} or later cannot run on a CUDA {driver} driver")));
        }
        Ok(())
    }
}

impl LoadedModule {
    pub fn kernel(&mut self, name: &str) -> Result<Arc<Kernel>> {
        if !self.kernels.contains_key(name) {
            let mut kernel = self.module.kernel(name).map_err(|error| Error::INVALID_PTX.because(error))?;
            if let Some(log) = env::var_os("KILN_SIM_REACH") {
                log_reach(&mut kernel, log.as_ref()).map_err(|error| Error::INVALID_VALUE.because(error))?;
            }
            self.kernels.insert(name.to_owned(), kernel.into());
        }
        Ok(self.kernels[name].clone())
    }
}
