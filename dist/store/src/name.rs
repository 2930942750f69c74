//! The name of a model on Hugging Face.

use std::fmt;

const HOSTS: [&str; 2] = ["hf.co/", "huggingface.co/"];

/// `owner/repo`, and perhaps a tag that says which of the repository's models.
#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub(crate) repository: String,
    /// A type, such as `Q4_K_M`, or a file.
    pub(crate) tag: Option<String>,
}

impl Name {
    /// Takes `owner/repo[:tag]`, with or without the hub's address before it, and the address of a file there.
    pub fn parse(text: &str) -> Option<Self> {
        let address = HOSTS.iter().find_map(|host| text.trim_start_matches("https://").strip_prefix(host));
        let text = address.map_or(text, |address| address.trim_end_matches("?download=true").trim_end_matches('/'));
        let file = ["/blob/main/", "/resolve/main/"].iter().find_map(|infix| address.and(text.split_once(infix)));
        let (repository, tag) = file.or(text.split_once(':')).unwrap_or((text, "latest"));
        let (owner, repo) = repository.split_once('/')?;
        // Ollama's clients add this tag to a name that has none.
        let tag = (!tag.eq_ignore_ascii_case("latest")).then(|| tag.to_owned());
        (is_word(owner) && is_word(repo) && tag.as_deref() != Some(""))
            .then(|| Self { repository: repository.into(), tag })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

/// The hub's rule for each half of a repository's name.
fn is_word(word: &str) -> bool {
    let allowed = word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let marks_misplaced = word.trim_matches(['-', '.']) != word || word.contains("--") || word.contains("..");
    allowed && !marks_misplaced && (1..=96).contains(&word.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_paste_them() {
        for (text, name) in [
            ("a/b.1", "a/b.1"),
            ("a/b:latest", "a/b"),
            ("hf.co/a/b:Q4_0", "a/b:Q4_0"),
            ("https://huggingface.co/a/b/", "a/b"),
            ("https://huggingface.co/a/b/resolve/main/c/d.gguf?download=true", "a/b:c/d.gguf"),
        ] {
            assert_eq!(Name::parse(text).unwrap().to_string(), name);
        }
        for text in ["a", "a/b/c", "../b", "a/..", "/b", "a/b:", "a--b/c", "a/b?c", "a\\b/c", "https://elsewhere/a/b"] {
            assert_eq!(Name::parse(text), None, "{text}");
        }
    }
}
