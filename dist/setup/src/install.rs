//! Installing, upgrading and rolling back.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use kiln_loader::Install;
use kiln_loader::launcher::Layout;

use crate::prefix::{Made, Prefix};
use crate::registry::{self, UserPath};
use crate::{files, uninstall};

pub fn install(prefix: &Prefix, uninstaller: Option<&Path>) -> Result<()> {
    let (version, path) = (Install::of_this_program()?.version().to_owned(), UserPath::read()?);
    let (made, is_first) = (plan(prefix, uninstaller.is_some(), &path)?, prefix.layout.kept()?.is_empty());

    let installed = record(prefix, &made)
        .and_then(|()| switch(prefix, &version))
        .and_then(|()| renew(prefix, &prefix.launcher, &env::current_exe()?))
        .and_then(|()| uninstaller.map_or(Ok(()), |source| renew(prefix, &prefix.uninstaller, source)));
    sweep(prefix);
    if installed.is_err() && is_first {
        _ = uninstall::undo(prefix, &made);
    }
    installed?;

    if made.uninstaller {
        registry::list_app(prefix, &version).context("cannot list Kiln among your apps")?;
    }
    let was_on_path = path.has(&prefix.bin);
    if !was_on_path {
        // Read again, since trying the new version can take a while.
        UserPath::read()?.add(&prefix.bin)?;
    }
    println!("Installed Kiln {version} as {}\n", prefix.launcher.display());
    Command::new(&prefix.launcher).arg("doctor").status()?;
    if !was_on_path {
        println!("\n{} is now on your PATH. Open a new terminal, and run `kiln`.", prefix.bin.display());
    }
    Ok(())
}

/// All that this install and earlier ones will have made.
fn plan(prefix: &Prefix, has_uninstaller: bool, path: &UserPath) -> Result<Made> {
    let must_be_free = |file: &Path| {
        ensure!(!file.exists(), "{} is another program: move it, or choose another folder", file.display());
        Ok(())
    };
    let mut made = prefix.made()?.map_or_else(|| must_be_free(&prefix.launcher).map(|()| Made::default()), Ok)?;
    if has_uninstaller && !made.uninstaller {
        must_be_free(&prefix.uninstaller)?;
        made.uninstaller = true;
    }
    let needed = prefix.layout.versions.ancestors().chain([&*prefix.bin]);
    made.folders.extend(needed.filter(|folder| !folder.exists()).map(PathBuf::from));
    made.path_entry |= !path.has(&prefix.bin);
    Ok(made)
}

fn record(prefix: &Prefix, made: &Made) -> Result<()> {
    for folder in [&prefix.layout.versions, &prefix.bin] {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make {}: choose another folder", folder.display()))?;
    }
    // What a killed installer left may be taking the room that this one needs.
    sweep(prefix);
    prefix.replace(&prefix.record, &serde_json::to_vec_pretty(made)?)
}

/// Makes this program's version the current one, and keeps the last other version for rolling back.
fn switch(prefix: &Prefix, version: &str) -> Result<()> {
    let kept = prefix.layout.kept()?;
    let new = place(prefix, &kept, version)?;
    try_out(&new, kept.first(), version)?;

    let names = [&new].into_iter().chain(&kept).map(|folder| folder.file_name().unwrap_or_default().to_string_lossy());
    let names: Vec<_> = names.collect();
    let before = names.iter().find(|name| !name.starts_with(&format!("{version}_")));
    let list: String = names.first().into_iter().chain(before).map(|name| format!("{name}\n")).collect();
    prefix.replace(&prefix.layout.list, list.as_bytes())
}

/// This version's folder in the prefix: the kept one that this program is part of, or else a new copy.
fn place(prefix: &Prefix, kept: &[PathBuf], version: &str) -> Result<PathBuf> {
    let program = env::current_exe()?.canonicalize()?;
    let source = program.ancestors().nth(2).context("this program is not in an unpacked archive")?;
    if let Some(folder) = kept.iter().find(|folder| folder.canonicalize().is_ok_and(|folder| folder == source)) {
        return Ok(folder.clone());
    }
    ensure!(!prefix.root.canonicalize()?.starts_with(source), "the archive was unpacked here: choose another folder");
    let moment = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let folder = prefix.layout.versions.join(format!("{version}_{moment}"));
    files::copy_tree(source, &folder).with_context(|| {
        format!("cannot copy version {version} to {}, so nothing was changed", prefix.root.display())
    })?;
    Ok(folder)
}

/// Runs the new version where it lies. Where no variant of it works, it must not replace a version that does.
fn try_out(new: &Path, current: Option<&PathBuf>, version: &str) -> Result<()> {
    let run = |folder: &Path, argument| Command::new(Layout::program(folder)).arg(argument).output();
    let works = |folder, argument| run(folder, argument).is_ok_and(|output| output.status.success());
    ensure!(works(new, "--version"), "version {version} does not start here; nothing was changed");
    let Some(current) = current else { return Ok(()) };
    let Output { status, stdout, stderr } = run(new, "doctor")?;
    if !status.success() && works(current, "doctor") {
        eprint!("{}", String::from_utf8_lossy(&[stdout, stderr].concat()));
        bail!("no variant of version {version} works here; nothing was changed");
    }
    Ok(())
}

/// Any version's launcher or uninstaller serves any other version, so one that cannot be replaced may stay.
fn renew(prefix: &Prefix, program: &Path, source: &Path) -> Result<()> {
    if files::is_running(program) {
        return Ok(());
    }
    prefix.replace(program, &fs::read(source)?).or_else(|error| if program.exists() { Ok(()) } else { Err(error) })
}

/// Removes the versions that are neither kept nor running. One that runs starts its workers from its folder.
fn sweep(prefix: &Prefix) {
    let Ok(kept) = prefix.layout.kept() else { return };
    for folder in prefix.versions() {
        if !kept.contains(&folder) && !files::is_running(&Layout::program(&folder)) {
            _ = files::remove(&folder);
        }
    }
    _ = files::remove(&prefix.draft);
}
