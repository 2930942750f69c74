//! Ollama's stores, which Kiln only reads.
//!
//! ```text
//! manifests/HOST/NAMESPACE/MODEL/TAG    JSON that lists the model's layers by their digests
//! manifests-v2/…                        the same in newer stores, where it may list a manifest for each format
//! blobs/sha256-DIGEST                   a layer, one of which is the GGUF; or a listed manifest
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::{Local, Origin, files};

const DEFAULT_HOSTS: [&str; 2] = ["registry.ollama.ai/", "ollama.com/"];
const DEFAULT_NAMESPACE: &str = "library/";

pub struct Ollama {
    pub folders: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
    manifests: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

impl Ollama {
    pub fn models(&self) -> impl Iterator<Item = Local> {
        self.manifests().into_iter().filter_map(|(name, (store, manifest))| read(name, store, &manifest).ok())
    }

    pub fn find(&self, name: &str) -> Result<Option<Local>> {
        let wanted = shortest(&name.to_ascii_lowercase());
        let found = self.manifests().into_iter().find(|(name, _)| name.eq_ignore_ascii_case(&wanted));
        let Some((name, (store, manifest))) = found else { return Ok(None) };
        read(name.clone(), store, &manifest).map(Some).with_context(|| format!("cannot use Ollama's {name}"))
    }

    /// The store and the manifest of each name. An earlier store hides a later one's.
    fn manifests(&self) -> BTreeMap<String, (&Path, PathBuf)> {
        let mut manifests = BTreeMap::new();
        let layouts =
            self.folders.iter().flat_map(|store| ["manifests-v2", "manifests"].map(|tree| (store, store.join(tree))));
        for (store, folder) in layouts.rev() {
            for file in files::walk(&folder, 4) {
                if let Some((model, tag)) = file.rsplit_once('/').filter(|_| file.split('/').count() == 4) {
                    manifests.insert(shortest(&format!("{model}:{tag}")), (store.as_path(), folder.join(&file)));
                }
            }
        }
        manifests
    }
}

/// A name as Ollama lists it: with a tag, and without the default host and namespace.
fn shortest(name: &str) -> String {
    let name = DEFAULT_HOSTS.iter().find_map(|host| name.strip_prefix(host)).unwrap_or(name);
    let name = name.strip_prefix(DEFAULT_NAMESPACE).unwrap_or(name);
    if name.rfind(':') > name.rfind('/') { name.into() } else { format!("{name}:latest") }
}

fn read(name: String, store: &Path, path: &Path) -> Result<Local> {
    let (manifest, digest) = Manifest::read(path)?;
    let listed = |entry: &Layer| Manifest::read(&entry.blob(store)?)?.0.weights(store);
    let weights = manifest.manifests.iter().flatten().map(listed).reduce(Result::or);
    let weights = weights.unwrap_or_else(|| manifest.weights(store))?;
    let model = Local::new(name, weights.clone(), &[weights], Origin::Ollama)?;
    Ok(Local { digest, modified: fs::metadata(path)?.modified()?, ..model })
}

impl Manifest {
    /// With its digest.
    fn read(path: &Path) -> Result<(Self, String)> {
        let text = files::read_small(path).with_context(|| format!("cannot read {}", path.display()))?;
        let manifest = serde_json::from_slice(&text).with_context(|| format!("{} is damaged", path.display()))?;
        Ok((manifest, files::sha256(&text)))
    }

    fn weights(&self, store: &Path) -> Result<PathBuf> {
        let of_kind = |kind: &str| {
            let media_type = format!("application/vnd.ollama.image.{kind}");
            Vec::from_iter(self.layers.iter().flatten().filter(|layer| layer.media_type == media_type))
        };
        ensure!(of_kind("adapter").is_empty(), "it has a LoRA adapter, which Kiln does not apply");
        let [weights] = of_kind("model")[..] else { bail!("its weights are not one GGUF file on this machine") };
        weights.blob(store)
    }
}

impl Layer {
    fn blob(&self, store: &Path) -> Result<PathBuf> {
        let digest = self.digest.strip_prefix("sha256:").filter(|digest| files::is_hex(digest, 64));
        let digest = digest.with_context(|| format!("its manifest is damaged: {:.80?} is no digest", self.digest))?;
        Ok(store.join(format!("blobs/sha256-{digest}")))
    }
}
