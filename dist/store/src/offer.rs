//! Which models a repository holds, as told by the names of its files, and which of them a tag means.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
const CHECKPOINT_TAG: &str = "safetensors";

/// What a name without a tag means: the first of these that there is.
const DEFAULTS: [&str; 10] =
    ["Q4_K_M", "Q4_K_S", "Q4_K_XL", "Q4_0", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", CHECKPOINT_TAG];

/// Words in the names of GGUF files that are not language models.
const ACCESSORIES: [&str; 2] = ["mmproj", "imatrix.gguf"];

#[derive(Clone, Debug, PartialEq)]
pub enum Offer {
    /// One file, or all the parts of a split one, in order.
    Gguf(Vec<String>),
    /// Safetensors at the top of the repository.
    Checkpoint,
}

/// The models among `files`, but for split ones that lack a part.
pub fn offers<'a>(files: impl IntoIterator<Item = &'a String>) -> Vec<Offer> {
    let (mut ggufs, mut has_checkpoint) = (BTreeMap::<_, Vec<_>>::new(), false);
    for file in files {
        has_checkpoint |= file == WEIGHTS || file == INDEX;
        if file.ends_with(".gguf") && !ACCESSORIES.iter().any(|word| file.to_lowercase().contains(word)) {
            ggufs.entry(stem_and_parts(file)).or_default().push(file.clone());
        }
    }
    ggufs.values_mut().for_each(|parts| parts.sort());
    let whole = ggufs.into_iter().filter(|((_, parts), files)| files.len() == *parts);
    whole.map(|(_, files)| Offer::Gguf(files)).chain(has_checkpoint.then_some(Offer::Checkpoint)).collect()
}

/// The offer that `tag` means, if any does.
pub fn choose<'a>(offers: &'a [Offer], tag: Option<&str>) -> Result<Option<&'a Offer>> {
    let meant_by = |tag: &str| {
        let closest = offers.iter().filter_map(|offer| offer.distance(tag)).min()?;
        Some(Vec::from_iter(offers.iter().filter(|offer| offer.distance(tag) == Some(closest))))
    };
    let meant = match tag {
        Some(tag) => meant_by(tag).unwrap_or_default(),
        None => DEFAULTS.into_iter().find_map(meant_by).unwrap_or(offers.iter().collect()),
    };
    if meant.len() > 1 {
        bail!("the name could mean several models; put one of these after a colon: {}", tags(meant, offers));
    }
    Ok(meant.first().copied())
}

/// For a message: the tags of `some` among `all`.
pub fn tags<'a>(some: impl IntoIterator<Item = &'a Offer>, all: &[Offer]) -> String {
    Vec::from_iter(some.into_iter().take(50).map(|offer| offer.tag(all))).join(", ")
}

impl Offer {
    /// The shortest tag that tells it from the others in `all`.
    pub fn tag(&self, all: &[Self]) -> &str {
        let Self::Gguf(files) = self else { return CHECKPOINT_TAG };
        let is_unique = |tag: &&str| all.iter().filter(|offer| offer.distance(tag) == Some(0)).count() == 1;
        type_in(stem_and_parts(&files[0]).0).filter(is_unique).unwrap_or(&files[0])
    }

    /// How loosely `tag` names it, if at all: `Q4_K_XL` means `UD-Q4_K_XL` unless a file has that very type.
    fn distance(&self, tag: &str) -> Option<usize> {
        let is_tag = |spelling: &str| spelling.eq_ignore_ascii_case(tag);
        let Self::Gguf(files) = self else { return is_tag(CHECKPOINT_TAG).then_some(0) };
        let stem = stem_and_parts(&files[0]).0;
        let kind = type_in(stem).unwrap_or(stem);
        let exact = files.iter().map(String::as_str).chain([stem, kind]);
        let loose = exact.clone().map(base_name).chain([kind.trim_start_matches("UD-"), kind.trim_end_matches("_MOE")]);
        [exact.clone().any(is_tag), loose.clone().any(is_tag)].iter().position(|&named| named)
    }
}

/// A GGUF's name without its ending, which in a split one is like `-00001-of-00003.gguf`.
pub fn stem_and_parts(file: &str) -> (&str, usize) {
    let whole = file.trim_end_matches(".gguf");
    let count = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    let split = || {
        let (start, parts) = whole.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        count(number).and(count(parts)).map(|parts| (stem, parts))
    };
    split().unwrap_or((whole, 1))
}

/// The last word of a file's name that is a tensor type, with the `UD-` that marks Unsloth's mixes.
fn type_in(stem: &str) -> Option<&str> {
    let is_type = |word: &str| {
        let word = word.to_ascii_uppercase();
        let mut rests = ["Q", "IQ", "TQ", "MXFP"].into_iter().filter_map(|start| word.strip_prefix(start));
        rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
            || ["F16", "BF16", "F32", "FP16", "FP32"].contains(&word.as_str())
    };
    let mut starts = stem.rmatch_indices(['-', '.', '/', '_']).map(|(at, _)| at + 1).chain([0]);
    starts.find_map(|start| {
        let word = stem[start..].split(['-', '.', '/']).next().filter(|word| is_type(word))?;
        Some(&stem[stem[..start].strip_suffix("UD-").map_or(start, str::len)..start + word.len()])
    })
}

fn base_name(file: &str) -> &str {
    file.rsplit('/').next().unwrap_or(file)
}
