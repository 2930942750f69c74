//! The Debian package.
//!
//! A version has a folder of its own, /usr/lib/kiln/VERSION, and the link /usr/bin/kiln is the last thing that dpkg
//! puts in place. So an upgrade that is stopped anywhere leaves one whole version.

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::Program;
use super::payload::{MAN_PAGE, NOTICES, ZSH_COMPLETIONS};
use crate::archive::{Archive, MODIFIED};
use crate::cache::{Blob, read};
use crate::target::Target;
use crate::workshop::Workshop;

/// Debian's name for a target that it has.
pub fn architecture(target: Target) -> Option<&'static str> {
    match target {
        Target::LinuxX86_64 => Some("amd64"),
        Target::LinuxAarch64 => Some("arm64"),
        Target::WindowsX86_64 => None,
    }
}

pub fn pack(workshop: &Workshop, architecture: &str, payload: &Archive, program: &Program) -> Result<Blob> {
    let cache = &workshop.cache;
    // In Debian's order a tilde, not a hyphen, puts 1.0.0-rc.1 before 1.0.0.
    let version = workshop.version.replace('-', "~");
    let data = data(workshop, &version, payload, program)?;

    let kibibytes = data.files().map(|(_, file)| file.bytes.div_ceil(1024)).sum::<u64>();
    let fields = format!("Version: {version}\nArchitecture: {architecture}\nInstalled-Size: {kibibytes}\n");
    let mut control = Archive::new(cache, String::new());
    control.text("control", (super::source(workshop, "deb/control")? + &fields).into());
    for name in ["preinst", "postinst", "prerm"] {
        control.program(name, super::source(workshop, "deb/keep-running")?.into());
    }

    let mut deb = b"!<arch>\n".to_vec();
    for (name, member) in [
        ("debian-binary", b"2.0\n".to_vec()),
        ("control.tar.gz", cache.load(&control.tar_gz()?)?),
        ("data.tar.gz", cache.load(&data.tar_gz()?)?),
    ] {
        writeln!(deb, "{name:<16}{MODIFIED:<12}0     0     100644  {:<10}`", member.len())?;
        deb.extend(member);
        deb.resize(deb.len().next_multiple_of(2), b'\n');
    }
    cache.store(&deb)
}

/// The payload, with each file where Debian keeps its kind.
fn data<'a>(workshop: &'a Workshop, version: &str, payload: &Archive<'a>, program: &Program) -> Result<Archive<'a>> {
    let mut data = Archive::new(&workshop.cache, "usr".into());
    for (path, _) in payload.files() {
        let place = match path.split_once('/') {
            _ if path == MAN_PAGE => continue,
            _ if path == ZSH_COMPLETIONS => "share/zsh/vendor-completions/_kiln".into(),
            Some(("share", _)) => path.into(),
            Some(_) => format!("lib/kiln/{version}/{path}"),
            None => format!("share/doc/kiln/{path}"),
        };
        data.borrow(&place, payload, path);
    }
    data.link("bin/kiln", &format!("../lib/kiln/{version}/bin/kiln"));

    let mut man_page = GzEncoder::new(Vec::new(), Compression::best());
    man_page.write_all(&workshop.cache.load(&program.manuals[MAN_PAGE])?)?;
    data.text(&format!("{MAN_PAGE}.gz"), man_page.finish()?);

    let terms = format!("Kiln is under the licence below or, as you choose, LICENSE-APACHE. See also {NOTICES}.\n\n");
    data.text("share/doc/kiln/copyright", [terms.into(), read(&workshop.root.join("LICENSE-MIT"))?].concat());
    Ok(data)
}
