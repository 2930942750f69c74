//! The Hugging Face cache, as `huggingface_hub` lays it out.
//!
//! ```text
//! models--OWNER--REPO/refs/main               the latest commit
//! models--OWNER--REPO/blobs/HASH              a file's contents
//! models--OWNER--REPO/snapshots/COMMIT/FILE   a link to its blob, or the file itself where there are no links
//! ```

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::Result;

use crate::offer::{self, Offer};
use crate::receipts::Receipts;
use crate::{Local, Name, Origin, files};

/// How many levels a repository's files may lie below its top.
pub const MAX_DEPTH: usize = 8;

pub struct Cache {
    pub folder: PathBuf,
    pub receipts: Receipts,
}

pub struct Repository {
    pub name: String,
    pub folder: PathBuf,
}

/// A whole model in one snapshot.
pub struct Stored {
    pub offer: Offer,
    pub snapshot: PathBuf,
    pub weights: Vec<PathBuf>,
}

impl Cache {
    pub fn models(&self) -> impl Iterator<Item = Local> {
        self.repositories().flat_map(|repository| self.latest(&repository)).map(|(_, model)| model)
    }

    pub fn find(&self, name: &Name) -> Result<Option<Local>> {
        let Some(repository) = self.repository(name) else { return Ok(None) };
        let (offers, models): (Vec<_>, Vec<_>) = self.latest(&repository).into_iter().unzip();
        let chosen = offer::choose(&offers, name.tag.as_deref())?;
        Ok(offers.iter().zip(models).find(|(offer, _)| Some(*offer) == chosen).map(|(_, model)| model))
    }

    /// The hub ignores the case of a name.
    pub fn repository(&self, name: &Name) -> Option<Repository> {
        let alike = self.repositories().filter(|repository| repository.name.eq_ignore_ascii_case(&name.repository));
        alike.min_by_key(|repository| repository.name != name.repository)
    }

    fn repositories(&self) -> impl Iterator<Item = Repository> {
        files::entries(&self.folder).into_iter().filter_map(|entry| {
            let name = Name::parse(&entry.strip_prefix("models--")?.replace("--", "/"))?.repository;
            Some(Repository { name, folder: self.folder.join(entry) })
        })
    }

    /// Each of a repository's models, from the latest snapshot that has it.
    fn latest(&self, repository: &Repository) -> Vec<(Offer, Local)> {
        let (mut stored, mut offers) = (repository.stored(), Vec::new());
        stored.retain(|model| (!offers.contains(&model.offer)).then(|| offers.push(model.offer.clone())).is_some());
        let describe = |Stored { offer, snapshot, weights }| {
            let tag = (offers != [Offer::Checkpoint]).then(|| offer.tag(&offers).to_owned());
            let name = Name { repository: repository.name.clone(), tag }.to_string();
            let path = if offer == Offer::Checkpoint { snapshot } else { weights[0].clone() };
            let is_kilns = weights.iter().any(|file| self.receipts.cover(file));
            let origin = if is_kilns { Origin::Kiln } else { Origin::HuggingFace };
            Some((offer, Local::new(name, path, &weights, origin).ok()?))
        };
        stored.into_iter().filter_map(describe).collect()
    }
}

impl Repository {
    /// The models of all its snapshots. A commit that changes only a README leaves the weights in an older one.
    pub fn stored(&self) -> Vec<Stored> {
        let whole_in = |snapshot: PathBuf| {
            offer::offers(&files::walk(&snapshot, MAX_DEPTH)).into_iter().filter_map(move |offer| {
                let weights: Vec<_> = match &offer {
                    Offer::Gguf(files) => files.iter().map(|file| snapshot.join(file)).collect(),
                    Offer::Checkpoint => {
                        let gguf = kiln_gguf::Gguf::open_without_vocabulary(&snapshot).ok()?;
                        gguf.parts().iter().map(|part| part.path.clone()).collect()
                    }
                };
                let is_whole = weights.iter().all(|file| file.is_file());
                is_whole.then(|| Stored { offer, snapshot: snapshot.clone(), weights })
            })
        };
        self.snapshots().into_iter().flat_map(whole_in).collect()
    }

    /// That of the main branch, then the others from the newest on.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let main = files::read_small(&self.folder.join("refs/main")).unwrap_or_default();
        let folder = self.folder.join("snapshots");
        let mut commits = files::entries(&folder);
        commits.sort_by_cached_key(|commit| {
            let modified = folder.join(commit).metadata().and_then(|snapshot| snapshot.modified());
            Reverse((commit.as_bytes() == main.trim_ascii(), modified.ok()))
        });
        commits.iter().map(|commit| folder.join(commit)).collect()
    }
}
