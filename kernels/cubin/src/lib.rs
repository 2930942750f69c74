//! What a cubin says of its kernels, and what each GPU architecture allows.
//!
//! The builder audits one against the other, the CUDA back end sizes its launches by the first, and the simulator
//! enforces the second.

mod limits;

use anyhow::{Context, Result};
use object::{File, Object, ObjectSection, ObjectSymbol, SectionKind, Symbol, SymbolKind};

pub use limits::Limits;

/// How a kernel is launched, as its source declares in the constant `NAME_shape` (see `kernels/cuda/kernel.cuh`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub threads: u32,
    /// The most dynamic shared memory that a launch may ask for.
    pub shared_bytes: u32,
    /// What one block covers.
    pub rows: u32,
    pub tokens: u32,
    /// Whether it waits for its predecessor by itself, so that it may be launched before that has finished.
    pub overlaps: bool,
}

#[derive(Clone, Debug)]
pub struct Kernel {
    pub name: String,
    pub shape: Shape,
}

/// The kernels of a cubin, in the order of their names. One that declares no shape is an error.
pub fn kernels(cubin: &[u8]) -> Result<Vec<Kernel>> {
    let file = File::parse(cubin).context("the cubin is damaged")?;
    let shape_of = |name: &str| {
        let [threads, shared_bytes, rows, tokens, overlaps] =
            words(&file, file.symbol_by_name(&format!("{name}_shape"))?)?;
        Some(Shape { threads, shared_bytes, rows, tokens, overlaps: overlaps != 0 })
    };
    let mut kernels = Vec::new();
    for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition()) {
        if symbol.is_global() && !symbol.is_weak() {
            let name = symbol.name()?;
            let shape = shape_of(name).with_context(|| format!("kernel {name} has no shape: define it with KERNEL"))?;
            kernels.push(Kernel { name: name.into(), shape });
        }
    }
    kernels.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(kernels)
}

/// The numbers that a cubin declares with `CONSTANT`, by name.
pub fn constants(cubin: &[u8]) -> Result<Vec<(String, u32)>> {
    let file = File::parse(cubin).context("the cubin is damaged")?;
    let constant = |symbol: Symbol| {
        let name = symbol.name().ok()?.strip_suffix("_constant")?;
        words(&file, symbol).map(|[value]| (name.into(), value))
    };
    Ok(file.symbols().filter_map(constant).collect())
}

fn words<const COUNT: usize>(file: &File, symbol: Symbol) -> Option<[u32; COUNT]> {
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    if section.kind() == SectionKind::UninitializedData {
        return Some([0; COUNT]);
    }
    let bytes = section.data_range(symbol.address(), symbol.size()).ok()??;
    Some(<[[u8; 4]; COUNT]>::try_from(bytes.as_chunks().0).ok()?.map(u32::from_le_bytes))
}
