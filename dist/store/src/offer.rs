//! Which models a repository holds, as told by the names of its files, and which of them a tag means.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use kiln_gguf::checkpoint::{INDEX, WEIGHTS};

const CHECKPOINT_TAG: &str = "safetensors";

/// What a name without a tag means: the first of these that there is.
const DEFAULTS: [&str; 10] =
    ["Q4_K_M", "Q4_K_S", "Q4_K_XL", "Q4_0", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", CHECKPOINT_TAG];

/// Words in the names of GGUF files that are not language models.
const ACCESSORIES: [&str; 2] = ["mmproj", "imatrix.gguf"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offer {
    Gguf(Gguf),
    /// Safetensors at the top of the repository.
    Checkpoint,
}

/// `STEM.gguf`, or `STEM-00001-of-00003.gguf` and the other parts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gguf {
    pub stem: String,
    parts: Option<u32>,
}

/// The models that `files` hold, or hold some of.
pub fn offers(files: &[String]) -> Vec<Offer> {
    let is_gguf =
        |file: &str| file.ends_with(".gguf") && !ACCESSORIES.iter().any(|word| file.to_lowercase().contains(word));
    let weights = files.iter().filter(|&file| is_gguf(file) || file == WEIGHTS || file == INDEX);
    BTreeSet::from_iter(weights.map(|file| Offer::holding(file))).into_iter().collect()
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
    /// The model that a file would be part of.
    pub fn holding(file: &str) -> Self {
        if file.ends_with(".gguf") { Self::Gguf(Gguf::holding(file)) } else { Self::Checkpoint }
    }

    /// The shortest tag that tells it from the others in `all`.
    pub fn tag(&self, all: &[Self]) -> String {
        let Self::Gguf(gguf) = self else { return CHECKPOINT_TAG.into() };
        let is_unique = |tag: &&str| all.iter().filter(|offer| offer.distance(tag) == Some(0)).count() == 1;
        type_in(&gguf.stem).filter(is_unique).map_or_else(|| gguf.file(1), str::to_owned)
    }

    /// How loosely `tag` names it, if at all: `Q4_K_XL` means `UD-Q4_K_XL` unless a file has that very type.
    fn distance(&self, tag: &str) -> Option<usize> {
        let Self::Gguf(gguf) = self else { return tag.eq_ignore_ascii_case(CHECKPOINT_TAG).then_some(0) };
        let (kind, as_file) = (type_in(&gguf.stem).unwrap_or_default(), Gguf::holding(tag));
        let is_type = |kind: &str| kind.eq_ignore_ascii_case(tag);
        let is_file = |stem: &str| stem.eq_ignore_ascii_case(&as_file.stem);
        let exact = is_type(kind) || (is_file(&gguf.stem) && as_file.parts == gguf.parts);
        let loose = is_type(kind.trim_start_matches("UD-").trim_end_matches("_MOE"));
        [exact, loose || is_file(&gguf.stem) || is_file(base_name(&gguf.stem))].iter().position(|&named| named)
    }
}

impl Gguf {
    pub fn holding(file: &str) -> Self {
        let whole = file.strip_suffix(".gguf").unwrap_or(file);
        let count = |digits: &str| digits.parse().ok().filter(|&count| count > 0 && digits.len() == 5);
        let split = || {
            let (start, parts) = whole.rsplit_once("-of-")?;
            let (stem, number) = start.rsplit_once('-')?;
            count(number).and(count(parts)).map(|parts| Self { stem: stem.into(), parts: Some(parts) })
        };
        split().unwrap_or(Self { stem: whole.into(), parts: None })
    }

    pub fn files(&self) -> impl Iterator<Item = String> {
        (1..=self.parts.unwrap_or(1)).map(|number| self.file(number))
    }

    fn file(&self, number: u32) -> String {
        let part = self.parts.map(|parts| format!("-{number:05}-of-{parts:05}")).unwrap_or_default();
        format!("{}{part}.gguf", self.stem)
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The first file of the model that `tag` means.
    fn meant(files: &str, tag: Option<&str>) -> Result<Option<String>> {
        let offers = offers(&Vec::from_iter(files.split_whitespace().map(String::from)));
        for offer in &offers {
            assert_eq!(choose(&offers, Some(&offer.tag(&offers))).unwrap(), Some(offer));
        }
        Ok(choose(&offers, tag)?.map(|offer| if let Offer::Gguf(gguf) = offer { gguf.file(1) } else { WEIGHTS.into() }))
    }

    #[test]
    fn a_tag_means_a_whole_type_in_any_publishers_spelling() {
        let files = "Qwen3-4B-Q4_K_M.gguf Qwen3-4B-Q4_K.gguf Qwen3-4B-IQ4_XS.gguf m.BF16.gguf mmproj-F16.gguf m_q8_0.gguf
            m-UD-Q2_K_XL.gguf m-UD-Q6_K.gguf m-Q6_K.gguf m-MXFP4_MOE.gguf Q5_K_M/m-00002-of-00002.gguf model.safetensors";
        for (tag, file) in [
            ("q4_k_m", Some("Qwen3-4B-Q4_K_M.gguf")),
            ("Q4_K", Some("Qwen3-4B-Q4_K.gguf")),
            ("Q8_0", Some("m_q8_0.gguf")),
            ("Q2_K_XL", Some("m-UD-Q2_K_XL.gguf")),
            ("Q6_K", Some("m-Q6_K.gguf")),
            ("UD-Q6_K", Some("m-UD-Q6_K.gguf")),
            ("MXFP4", Some("m-MXFP4_MOE.gguf")),
            ("Q5_K_M", Some("Q5_K_M/m-00001-of-00002.gguf")),
            ("m.BF16.gguf", Some("m.BF16.gguf")),
            ("safetensors", Some(WEIGHTS)),
            ("F16", None),
            ("Q4_XS", None),
            ("Q4", None),
        ] {
            assert_eq!(meant(files, Some(tag)).unwrap().as_deref(), file, "{tag}");
        }
    }

    #[test]
    fn no_tag_means_the_usual_type_or_the_only_model() {
        assert_eq!(meant("m-Q8_0.gguf m-Q4_K_M.gguf model.safetensors", None).unwrap().unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(meant("m-f16.gguf model.safetensors", None).unwrap().unwrap(), WEIGHTS);
        assert_eq!(meant("README.md plain.gguf imatrix.gguf", None).unwrap().unwrap(), "plain.gguf");
        let ambiguous = meant("a-Q4_K_M.gguf b-Q4_K_M.gguf a-Q8_0.gguf", None).unwrap_err().to_string();
        assert!(ambiguous.ends_with("colon: a-Q4_K_M.gguf, b-Q4_K_M.gguf"), "{ambiguous}");
    }
}
