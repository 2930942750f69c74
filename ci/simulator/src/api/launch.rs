//! Modules, functions and launches.

use std::ffi::{CStr, c_char};
use std::slice;

use kiln_machines::Version;

use super::Out;
use crate::card::{Function, Handle};
use crate::driver::{self, current};
use crate::image::toolkit_major;
use crate::status::{Error, Result};
use crate::work::{KernelCall, Work};

const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
const COOPERATIVE: u32 = 2;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUlaunchConfig`.
#[repr(C)]
struct Configuration {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

type Arguments = *const *const u8;

unsafe fn launch(configuration: &Configuration, function: Handle, arguments: Arguments, extra: usize) -> Result {
    let &Configuration { grid, block, shared_bytes, stream, attributes, attribute_count } = configuration;
    let (mut cooperative, mut dependent) = (false, false);
    for attribute in (0..attribute_count as usize).map(|index| unsafe { &*attributes.add(index) }) {
        match attribute.id {
            COOPERATIVE => cooperative = attribute.value[0] != 0,
            PROGRAMMATIC_STREAM_SERIALIZATION => dependent = attribute.value[0] != 0,
            id => return Err(Error::NOT_SUPPORTED.because(format!("launch attribute {id} is not simulated"))),
        }
    }
    let card = &mut *current()?;
    let dependent = dependent && card.profile.compute >= Version(9, 0);
    if dependent && card.stream(stream)?.capture.is_some() {
        driver::require(Version(12, 3), "a dependent launch in a graph")?;
    }
    let Function { module, ref name, opted_in_bytes } = *card.functions.get(function)?;
    let loaded = card.modules.get(module)?;
    let (kernel, toolkit_major) = (loaded.kernel(name)?, toolkit_major(&loaded.module));
    if extra != 0 || arguments.is_null() && kernel.parameter_sizes().count() > 0 {
        return Err(Error::NOT_SUPPORTED.because("arguments are simulated only as an array of pointers"));
    }
    let copy = |(index, size)| unsafe { slice::from_raw_parts(*arguments.add(index), size) }.to_vec();
    let arguments = kernel.parameter_sizes().enumerate().map(copy).collect();
    let call = KernelCall { kernel, toolkit_major, grid, block, shared_bytes, opted_in_bytes, arguments, dependent };
    call.launch().check(card.gpu.hardware)?;
    if cooperative && grid.map(u64::from).iter().product::<u64>() > call.launch().resident_blocks(card.gpu.hardware) {
        return Err(Error::COOPERATIVE_LAUNCH_TOO_LARGE);
    }
    card.submit(stream, Work::Launch(call.into()))
}

export! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const u8) {
        module.set(current()?.load(image)?)
    }

    fn cuModuleUnload(module: Handle) {
        let mut card = current()?;
        card.modules.remove(module).map(|loaded| card.unloaded.push(loaded))
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        let (mut card, name) = (current()?, CStr::from_ptr(name).to_string_lossy().into_owned());
        card.modules.get(module)?.module.kernel_names().find(|known| *known == name).ok_or(Error::NOT_FOUND)?;
        function.set(card.functions.add(Function { module, name, opted_in_bytes: None }))
    }

    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: u32) {
        let mut card = current()?;
        let (limit, function) = (card.gpu.hardware.shared_bytes, card.functions.get(function)?);
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES if value > limit => {
                let name = &function.name;
                let why = format!("kernel `{name}` asks for {value} bytes of shared memory, where the limit is {limit}");
                return Err(Error::INVALID_VALUE.because(why));
            }
            MAX_DYNAMIC_SHARED_SIZE_BYTES => function.opted_in_bytes = Some(value),
            PREFERRED_SHARED_MEMORY_CARVEOUT => {}
            _ => return Err(Error::NOT_SUPPORTED.because(format!("function attribute {attribute} is not simulated"))),
        }
        Ok(())
    }

    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: Arguments, extra: usize,
    ) {
        let (grid, block, attributes) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z], std::ptr::null());
        let configuration = Configuration { grid, block, shared_bytes, stream, attributes, attribute_count: 0 };
        launch(&configuration, function, arguments, extra)
    }

    fn cuLaunchKernelEx(configuration: *const Configuration, function: Handle, arguments: Arguments, extra: usize) {
        launch(configuration.as_ref().ok_or(Error::INVALID_VALUE)?, function, arguments, extra)
    }
}
