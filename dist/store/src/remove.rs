//! Takes out of the cache what Kiln put there for a model, and nothing else.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use kiln_gguf::checkpoint::SETTINGS;

use crate::cache::{Cache, MAX_DEPTH, PARTIAL, Repository};
use crate::offer::{self, Offer};
use crate::{Name, files};

pub struct Removal {
    pub name: String,
    pub freed_bytes: u64,
    /// Whether the cache still has some of the model's weights, which another program put there.
    pub left_some: bool,
}

/// A file that has a receipt, and the model that it was pulled for.
struct Pulled {
    path: PathBuf,
    offer: Offer,
}

/// `None` if Kiln pulled nothing of the model.
pub fn remove(cache: &Cache, name: &Name) -> Result<Option<Removal>> {
    let Some(repository) = cache.repository(name) else { return Ok(None) };
    // A checkpoint's settings stay for as long as the cache has weights for it that another program downloaded.
    let is_anothers = |path: &Path| cache.receipts.subject(path).is_none();
    let keeps_settings = repository.files().any(|(name, path)| name.ends_with(".safetensors") && is_anothers(&path));
    let pulled = |path: PathBuf| {
        let subject = cache.receipts.subject(&path).filter(|name| !(keeps_settings && SETTINGS.contains(&&**name)))?;
        Some(Pulled { offer: Offer::holding(&subject), path })
    };
    let mut links = Vec::from_iter(repository.files().filter_map(|(_, path)| pulled(path)));
    let blobs = Vec::from_iter(repository.blobs().filter_map(pulled));

    let own = Vec::from_iter(BTreeSet::from_iter(links.iter().chain(&blobs).map(|file| file.offer.clone())));
    let all = Vec::from_iter(BTreeSet::from_iter([own.clone(), present(&repository)].concat()));
    let offer = match (&name.tag, &own[..]) {
        (None, [_, _, ..]) => bail!("Kiln pulled several; put one of these after a colon: {}", offer::tags(&own, &all)),
        (None, _) => own.first(),
        (Some(tag), _) => offer::choose(&all, Some(tag))?,
    };
    let Some(offer) = offer.filter(|offer| own.contains(offer)) else { return Ok(None) };
    links.retain(|link| link.offer == *offer);

    let unfinished =
        blobs.iter().filter(|blob| blob.offer == *offer).filter_map(|blob| file_name(&blob.path).strip_suffix(PARTIAL));
    let lock = |etag| repository.try_lock(etag)?.context("it is being downloaded; stop that first");
    let _locks = unfinished.map(lock).collect::<Result<Vec<_>>>()?;

    // Links go first, so that none is ever left without its blob.
    let released = targets(links.iter().map(|link| link.path.clone()));
    let mut freed_bytes = links.iter().map(|link| delete(cache, &link.path)).sum::<Result<u64>>()?;
    let in_use = targets(repository.files().map(|(_, path)| path));
    for blob in &blobs {
        if (blob.offer == *offer || released.contains(file_name(&blob.path))) && !in_use.contains(file_name(&blob.path))
        {
            freed_bytes += delete(cache, &blob.path)?;
        }
    }
    tidy(&repository);
    Ok(Some(Removal {
        name: repository.name_of(offer, &all),
        freed_bytes,
        left_some: present(&repository).contains(offer),
    }))
}

fn present(repository: &Repository) -> Vec<Offer> {
    offer::offers(&Vec::from_iter(repository.files().map(|(name, _)| name)))
}

/// The names of the blobs that links lead to.
fn targets(links: impl Iterator<Item = PathBuf>) -> HashSet<String> {
    links.flat_map(fs::read_link).map(|blob| file_name(&blob).to_owned()).collect()
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Returns the bytes that this frees.
fn delete(cache: &Cache, path: &Path) -> Result<u64> {
    let file = fs::symlink_metadata(path)?;
    fs::remove_file(path).with_context(|| format!("cannot delete {}", path.display()))?;
    cache.receipts.discard(path);
    Ok(if file.is_file() { file.len() } else { 0 })
}

/// Removes empty folders, and the branch if it led to one: `huggingface_hub` takes that for damage.
fn tidy(repository: &Repository) {
    repository.snapshots().iter().for_each(|snapshot| files::prune(snapshot, MAX_DEPTH));
    let main = files::read_small(&repository.main()).unwrap_or_default();
    if !repository.snapshots().iter().any(|snapshot| file_name(snapshot).as_bytes() == main.trim_ascii()) {
        _ = fs::remove_file(repository.main());
    }
    if files::walk(&repository.folder, MAX_DEPTH).is_empty() {
        files::prune(&repository.folder, MAX_DEPTH);
    }
}
