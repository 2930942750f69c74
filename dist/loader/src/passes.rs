//! The memory of self-tests passed: a folder for each library on each device and driver, with an empty file for
//! each case.
//!
//! Empty files cannot be torn, so processes share the memory without locks. Errors are ignored, since a pass that
//! is not recorded only means testing again.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

/// What one library has passed on one device.
pub struct Passes(Option<PathBuf>);

impl Passes {
    /// `device` tells the card and its driver, or the processor, from all others.
    pub fn new(home: Option<&Path>, device: &str, library_hash: &str) -> Self {
        Self(home.map(|home| home.join("self-tests").join(file_name(&format!("{device}\n{library_hash}")))))
    }

    pub fn contains(&self, case: &str) -> bool {
        self.0.as_ref().is_some_and(|folder| folder.join(file_name(case)).is_file())
    }

    pub fn remember(&self, case: &str) {
        if let Some(folder) = &self.0 {
            _ = fs::create_dir_all(folder).and_then(|()| fs::write(folder.join(file_name(case)), ""));
        }
    }

    pub fn forget(&self) {
        if let Some(folder) = &self.0 {
            _ = fs::remove_dir_all(folder);
        }
    }
}

fn file_name(text: &str) -> String {
    format!("{:.32x}", Sha256::digest(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_holds_for_one_case_device_and_library_until_forgotten() {
        let home = tempfile::tempdir().unwrap();
        let passes = |device, library| Passes::new(Some(home.path()), device, library);
        passes("card", "library").remember("case");
        assert!(passes("card", "library").contains("case"));
        assert!(!passes("card", "library").contains("other"));
        assert!(!passes("other", "library").contains("case"));
        assert!(!passes("card", "other").contains("case"));
        passes("card", "library").forget();
        assert!(!passes("card", "library").contains("case"));
    }
}
