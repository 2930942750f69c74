//! The third-party notices: every component with its authors and licence, then each licence text once.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::components::Components;
use crate::cache::read;

const INTRODUCTION: &str = "Kiln contains the works listed here. The licence texts that they come with follow the list;\n\
                            for the others, see the website. LICENSE-MIT and LICENSE-APACHE have those two licences.\n";

pub fn text(components: &Components) -> Result<String> {
    let mut notices = String::from(INTRODUCTION);
    let mut users = BTreeMap::<_, BTreeSet<_>>::new();
    for component in components.all.values() {
        let (name, source) = (&component.name, component.source.as_ref());
        let title = source.map_or(name.clone(), |source| format!("{name} {}", source.version));
        writeln!(notices, "\n{title}\n    {}", component.licence)?;
        for line in component.authors.iter().chain(&component.website) {
            writeln!(notices, "    {line}")?;
        }
        for file in source.map_or(Ok(Vec::new()), |source| licence_files(&source.folder))? {
            let text = String::from_utf8_lossy(&read(&file)?).replace("\r\n", "\n");
            users.entry(text.trim_matches('\n').to_owned()).or_default().insert(title.clone());
        }
    }
    let mut texts: Vec<_> = users.into_iter().map(|(text, users)| (Vec::from_iter(users).join(", "), text)).collect();
    texts.sort();
    for (users, text) in texts {
        writeln!(notices, "\n{}\n{users}\n\n{text}", "=".repeat(80))?;
    }
    Ok(notices)
}

/// At any depth, since a crate may bundle other people's code with its licence.
fn licence_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let (name, path) = entry.map(|entry| (entry.file_name().to_string_lossy().to_uppercase(), entry.path()))?;
        let names_a_licence =
            ["LICEN", "UNLICENSE", "COPYING", "COPYRIGHT", "NOTICE"].map(|word| name.starts_with(word));
        if path.is_dir() {
            files.extend(licence_files(&path)?);
        } else if names_a_licence.contains(&true) && !name.ends_with(".RS") {
            files.push(path);
        }
    }
    Ok(files)
}
