//! Links an engine's archive, and for CUDA a table of cubins, into a variant's shared library.

use std::fmt::Write;
use std::fs;

use anyhow::Result;

use crate::cache::{Blob, key, read};
use crate::cargo::Artifact;
use crate::workshop::{Workshop, command, run};

const EXPORTS: &str = "{ global: kiln_variant; local: *; };";
const FLAGS: &str = "-shared -fPIC -s -Wl,--undefined=kiln_variant,--version-script=exports.map,--gc-sections,--as-needed \
                     -Wl,-z,defs,-z,noexecstack,-z,relro,-z,now -lgcc_s -lutil -lrt -lpthread -lm -ldl";

pub fn cpu(workshop: &Workshop, engine: &Artifact) -> Result<Blob> {
    link(workshop, engine, "", &[], None)
}

/// The engine finds each named cubin in `kiln_modules`. Its `dlopen` is wrapped, so that it opens the driver that
/// the loader chose.
pub fn cuda(workshop: &Workshop, engine: &Artifact, modules: &[(&str, &Blob)]) -> Result<Blob> {
    let (mut cubins, mut rows) = (String::new(), String::new());
    for (name, Blob { sha256, bytes }) in modules {
        let symbol = format!("{name}_cubin");
        writeln!(
            cubins,
            r#"__asm__(".pushsection .rodata; .balign 16; {symbol}: .incbin \"{sha256}\"; .popsection");"#
        )?;
        writeln!(cubins, r#"extern const unsigned char {symbol}[] __attribute__((visibility("hidden")));"#)?;
        writeln!(rows, r#"{{"{name}", {symbol}, {bytes}}},"#)?;
    }
    let row = "struct { const char *name; const unsigned char *cubin; size_t bytes; }";
    let table = format!("#include <stddef.h>\n{cubins}const {row} kiln_modules[] = {{\n{rows}{{0}}}};\n");
    let cubins: Vec<_> = modules.iter().map(|(_, cubin)| *cubin).collect();
    link(workshop, engine, &table, &cubins, Some("-Wl,--wrap=dlopen"))
}

fn link(workshop: &Workshop, engine: &Artifact, source: &str, embedded: &[&Blob], flag: Option<&str>) -> Result<Blob> {
    let cache = &workshop.cache;
    cache.step(&key((&workshop.c.version, FLAGS, flag, &engine.sha256, source)), || {
        let scratch = cache.scratch()?;
        let folder = scratch.path();
        fs::write(folder.join("exports.map"), EXPORTS)?;
        fs::write(folder.join("variant.c"), source)?;
        for blob in embedded {
            fs::write(folder.join(&blob.sha256), cache.load(blob)?)?;
        }
        let (compiler, archive, flags) = (&workshop.c.path, &engine.path, FLAGS.split(' '));
        run(&mut command!(folder, "{compiler} variant.c {archive} {flags...} {flag...} -o library.so"))?;
        cache.store(&read(&folder.join("library.so"))?)
    })
}
