//! Links an engine's archive, and for CUDA a table of cubins, into a variant's shared library.

use std::fmt::Write;
use std::fs;

use anyhow::Result;

use crate::cache::{Blob, key, read};
use crate::cargo::Artifact;
use crate::platform::{Toolchain, imports};
use crate::workshop::{command, run};

/// How one format of libraries is made.
struct Format {
    /// The name and text of the file that makes `kiln_variant` the only export.
    exports: (&'static str, &'static str),
    flags: &'static str,
    constants: &'static str,
    /// Wraps the call that opens libraries, so that the CUDA engine opens only the driver that the loader chose.
    wrap: &'static str,
}

const ELF: Format = Format {
    exports: ("exports.map", "{ global: kiln_variant; local: *; };"),
    flags: "-fPIC -Wl,--version-script=exports.map,--as-needed,-z,defs,-z,noexecstack,-z,relro,-z,now \
            -lgcc_s -lutil -lrt -lpthread -lm -ldl",
    constants: ".rodata",
    wrap: "-Wl,--wrap=dlopen",
};

const PE: Format = Format {
    exports: ("exports.def", "EXPORTS kiln_variant DATA"),
    flags: "exports.def -Wl,--dynamicbase,--high-entropy-va,--nxcompat -lntdll -luserenv -lws2_32",
    constants: ".rdata",
    wrap: "-Wl,--wrap=LoadLibraryExW",
};

fn format(toolchain: &Toolchain) -> &'static Format {
    if toolchain.target.is_windows() { &PE } else { &ELF }
}

pub fn cpu(toolchain: &Toolchain, engine: &Artifact) -> Result<Blob> {
    link(toolchain, engine, "", &[], None)
}

/// The engine finds each named cubin in `kiln_modules`.
pub fn cuda(toolchain: &Toolchain, engine: &Artifact, modules: &[(&str, &Blob)]) -> Result<Blob> {
    let Format { constants, wrap, .. } = format(toolchain);
    let (mut cubins, mut rows) = (String::new(), String::new());
    for (name, Blob { sha256, bytes }) in modules {
        let symbol = format!("{name}_cubin");
        writeln!(cubins, r#"__asm__(".section {constants}; .balign 16; {symbol}: .incbin \"{sha256}\"; .text");"#)?;
        writeln!(cubins, "extern const unsigned char {symbol}[];")?;
        writeln!(rows, r#"{{"{name}", {symbol}, {bytes}}},"#)?;
    }
    let row = "struct { const char *name; const unsigned char *cubin; __SIZE_TYPE__ bytes; }";
    let table = format!("{cubins}const {row} kiln_modules[] = {{\n{rows}{{0}}}};\n");
    let cubins: Vec<_> = modules.iter().map(|(_, cubin)| *cubin).collect();
    link(toolchain, engine, &table, &cubins, Some(wrap))
}

fn link(
    toolchain: &Toolchain,
    engine: &Artifact,
    source: &str,
    embedded: &[&Blob],
    flag: Option<&str>,
) -> Result<Blob> {
    let (cache, Format { exports, flags, .. }) = (&toolchain.workshop.cache, format(toolchain));
    let system = toolchain.link_flags();
    cache.step(&key((&toolchain.c.version, &system, flags, flag, &engine.sha256, source)), || {
        let scratch = cache.scratch()?;
        let folder = scratch.path();
        fs::write(folder.join(exports.0), exports.1)?;
        fs::write(folder.join("variant.c"), source)?;
        for blob in embedded {
            fs::write(folder.join(&blob.sha256), cache.load(blob)?)?;
        }
        let (compiler, archive, name) = (&toolchain.c.path, &engine.path, toolchain.target.library());
        let flags = flags.split(' ');
        run(&mut command!(
            folder,
            "{compiler} -shared -s -Wl,--undefined=kiln_variant,--gc-sections variant.c {archive}
                {system...} {flags...} {flag...} -o {name}"
        ))?;
        let library = read(&folder.join(name))?;
        imports::audit(toolchain.target, &library)?;
        cache.store(&library)
    })
}
