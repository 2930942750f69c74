//! Removing exactly what was installed.

use std::fs;

use anyhow::{Context, Result, ensure};
use kiln_loader::launcher::Layout;

use crate::files;
use crate::prefix::{Made, Prefix};
use crate::registry::{self, UserPath};

pub fn uninstall(prefix: &Prefix) -> Result<()> {
    let Some(made) = prefix.made()? else {
        println!("Kiln is not installed in {}.", prefix.root.display());
        return Ok(());
    };
    ensure!(
        !prefix.versions().iter().any(|folder| files::is_running(&Layout::program(folder))),
        "kiln is running, and Windows cannot remove it then: close it, and try again; nothing was changed"
    );
    undo(prefix, &made)?;
    println!("Removed Kiln from {}. Models were left where they are.", prefix.root.display());
    Ok(())
}

/// The uninstallers run a copy of the launcher, so that goes late, and a stopped run can be repeated.
pub fn undo(prefix: &Prefix, made: &Made) -> Result<()> {
    let remove = |path| files::remove(path).with_context(|| format!("cannot remove {}", path.display()));
    if made.path_entry {
        UserPath::read()?.remove(&prefix.bin)?;
    }
    [&prefix.layout.list, &prefix.layout.versions, &prefix.draft].into_iter().try_for_each(|path| remove(path))?;
    if made.uninstaller {
        registry::unlist_app(prefix).context("cannot take Kiln off the list of your apps")?;
        // It normally runs as a copy. Whoever runs it in place, to wait for it, also removes it.
        _ = remove(&prefix.uninstaller);
    }
    remove(&prefix.launcher)?;
    remove(&prefix.record)?;

    // Deepest first. One that holds anything of the user's stays.
    let mut folders = made.folders.clone();
    folders.sort();
    folders.iter().rev().for_each(|folder| _ = fs::remove_dir(folder));
    Ok(())
}
