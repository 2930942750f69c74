//! The user's PATH, and Kiln's entry among the installed apps.

use std::path::Path;
use std::ptr;

use anyhow::{Context, Result};
use windows_registry::{CURRENT_USER, HSTRING, Key, Type};
use windows_sys::Win32::UI::WindowsAndMessaging::{
    HWND_BROADCAST, SMTO_ABORTIFHUNG, SendMessageTimeoutW, WM_SETTINGCHANGE,
};

use crate::prefix::Prefix;

const ENVIRONMENT: &str = "Environment";
const PATH: &str = "Path";
/// setup.nsi reads it too.
const APP: &str = r"Software\Microsoft\Windows\CurrentVersion\Uninstall\Kiln";

/// The PATH as the registry has it, of any length and with its %VARIABLES% unexpanded.
pub struct UserPath {
    key: Key,
    kind: Type,
    entries: Vec<String>,
}

impl UserPath {
    pub fn read() -> Result<Self> {
        let read = || {
            let key = CURRENT_USER.create(ENVIRONMENT)?;
            let (kind, entries) = match key.values()?.find(|(name, _)| name.eq_ignore_ascii_case(PATH)) {
                Some((_, value)) => (value.ty(), String::try_from(value)?.split(';').map(String::from).collect()),
                None => (Type::ExpandString, Vec::new()),
            };
            anyhow::Ok(Self { key, kind, entries })
        };
        read().context("cannot read your PATH")
    }

    pub fn has(&self, folder: &Path) -> bool {
        self.entries.iter().any(|entry| names(entry, folder))
    }

    pub fn add(mut self, folder: &Path) -> Result<()> {
        self.entries.insert(0, folder.display().to_string());
        self.write()
    }

    pub fn remove(mut self, folder: &Path) -> Result<()> {
        let Some(index) = self.entries.iter().position(|entry| names(entry, folder)) else { return Ok(()) };
        self.entries.remove(index);
        self.write()
    }

    fn write(self) -> Result<()> {
        let written = match self.kind {
            _ if self.entries.is_empty() => self.key.remove_value(PATH),
            Type::String => self.key.set_string(PATH, self.entries.join(";")),
            _ => self.key.set_expand_string(PATH, self.entries.join(";")),
        };
        written.context("cannot change your PATH")?;
        // This makes Explorer, and so each new terminal, take it up.
        let area = HSTRING::from(ENVIRONMENT);
        // SAFETY: the text ends with a zero, and outlives the call.
        unsafe {
            let area = area.as_ptr() as isize;
            SendMessageTimeoutW(HWND_BROADCAST, WM_SETTINGCHANGE, 0, area, SMTO_ABORTIFHUNG, 1000, ptr::null_mut());
        }
        Ok(())
    }
}

pub fn list_app(prefix: &Prefix, version: &str) -> Result<()> {
    let (app, uninstall) = (CURRENT_USER.create(APP)?, format!("\"{}\"", prefix.uninstaller.display()));
    // The location comes first, since unlisting goes by it.
    for (name, text) in [
        ("InstallLocation", &*prefix.root.to_string_lossy()),
        ("UninstallString", &uninstall),
        ("QuietUninstallString", &format!("{uninstall} /S")),
        ("DisplayVersion", version),
        ("DisplayName", "Kiln"),
    ] {
        app.set_string(name, text)?;
    }
    Ok(["NoModify", "NoRepair"].iter().try_for_each(|name| app.set_u32(name, 1))?)
}

/// Unless the entry is about an install in another folder.
pub fn unlist_app(prefix: &Prefix) -> Result<()> {
    let location = CURRENT_USER.open(APP).and_then(|app| app.get_string("InstallLocation"));
    if location.is_ok_and(|location| names(&location, &prefix.root)) {
        CURRENT_USER.remove_tree(APP)?;
    }
    Ok(())
}

fn names(text: &str, folder: &Path) -> bool {
    Path::new(&text.to_lowercase()) == Path::new(&folder.to_string_lossy().to_lowercase())
}
