//! The hub's API for one repository. All that it says is checked before it becomes part of a path.

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{HeaderMap, Method, StatusCode};

use crate::cache::MAX_DEPTH;
use crate::http::{Client, Response, header};
use crate::{Network, files};

/// The hub allows a repository 100,000 files.
const MAX_LISTING_MIB: u64 = 16;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// A repository at the latest commit of its main branch.
pub struct Remote<'a> {
    client: Client<'a>,
    /// As the hub spells it.
    pub name: String,
    pub commit: String,
    pub files: Vec<String>,
}

pub struct RemoteFile {
    /// A path that stays within the folder that it is joined to.
    pub name: String,
    /// Names its contents, and is a hash of them unless a mirror made it up.
    pub etag: String,
    pub bytes: u64,
}

#[derive(Deserialize)]
struct Listing {
    id: Option<String>,
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl<'a> Remote<'a> {
    pub fn open(network: &'a Network, name: &str) -> Result<Self> {
        let client = Client::new(network)?;
        let response = client.request(Method::GET, &format!("api/models/{name}/revision/main"), 0, |_| false)?;
        let (body, mut text) = (accepted(response, network, "repository")?.into_body(), Vec::new());
        body.into_reader()
            .take((MAX_LISTING_MIB << 20) + 1)
            .read_to_end(&mut text)
            .context("the hub's answer broke off")?;
        ensure!(
            text.len() as u64 <= MAX_LISTING_MIB << 20,
            "its list of files passes the limit of {MAX_LISTING_MIB} MiB"
        );
        let listing = serde_json::from_slice(&text);
        let Listing { id, sha, siblings } =
            listing.context("the answer is not a hub's; check HF_ENDPOINT and the proxy")?;
        ensure!(files::is_hex(&sha, 40), "the hub gives {sha:.80?} as its commit, which is no hash");
        // Names are shown to the user, whose terminal would obey a control character.
        let files = siblings.into_iter().map(|file| file.rfilename).filter(|name| !name.contains(char::is_control));
        let name = id.filter(|id| id.eq_ignore_ascii_case(name)).unwrap_or(name.into());
        Ok(Self { client, name, commit: sha, files: files.collect() })
    }

    pub fn describe(&self, name: &str) -> Result<RemoteFile> {
        let is_plain = |part: &str| !part.is_empty() && !part.ends_with(['.', ' ']) && !part.contains(['\\', ':']);
        let stays_within = name.split('/').all(is_plain) && name.split('/').count() <= MAX_DEPTH;
        ensure!(stays_within, "the hub names a file {name:.200?}, which has no place in the cache");

        // A redirect to the hub's storage says what the file is, where the storage itself would give another tag.
        let (mut etag, mut bytes) = (None, None);
        let linked = |headers: &HeaderMap| {
            etag = etag.take().or(header(headers, "x-linked-etag").map(str::to_owned));
            bytes = bytes.take().or(header(headers, "x-linked-size").map(str::to_owned));
            etag.is_some() && bytes.is_some()
        };
        let response = self.client.request(Method::HEAD, &self.path(name), 0, linked)?;
        let response = accepted(response, self.client.network, &format!("file as {name}"))?;
        let etag = etag.as_deref().or(header(response.headers(), "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        let is_word = (1..=128).contains(&etag.len()) && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        ensure!(is_word, "the hub gives {etag:.200?} as the hash of {name}");
        let bytes =
            bytes.as_deref().or(header(response.headers(), "content-length")).and_then(|text| text.parse().ok());
        let bytes = bytes.with_context(|| format!("the hub does not give the size of {name}"))?;
        Ok(RemoteFile { name: name.into(), etag: etag.into(), bytes })
    }

    /// The file from the byte `start` on. A server that cannot resume sends it all, and what lies before is skipped.
    pub fn read(&self, file: &RemoteFile, start: u64) -> Result<impl Read + use<>> {
        let response = self.client.request(Method::GET, &self.path(&file.name), start, |_| false)?;
        let response = accepted(response, self.client.network, &format!("file as {}", file.name))?;
        let first = match response.status() {
            StatusCode::PARTIAL_CONTENT => header(response.headers(), "content-range")
                .and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse().ok())
                .filter(|&first| first <= start)
                .context("the server sends another part than was asked for")?,
            _ => 0,
        };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(start - first), &mut io::sink()).map_err(ureq::Error::Io)?;
        Ok(body.take(file.bytes - start))
    }

    fn path(&self, file: &str) -> String {
        format!("{}/resolve/{}/{}", self.name, self.commit, utf8_percent_encode(file, ESCAPED))
    }
}

/// Explains a refusal to give the `thing` that was asked for.
fn accepted(response: Response, network: &Network, thing: &str) -> Result<Response> {
    let advice = match network.token {
        Some(_) => "HF_TOKEN must be a valid token that has access to it",
        None => "set HF_TOKEN to a token that has access to it",
    };
    match (response.status().as_u16(), header(response.headers(), "x-error-code")) {
        (..=399, _) => Ok(response),
        (_, Some("GatedRepo")) => bail!("the repository is gated: accept its terms on its page, and {advice}"),
        (404, Some("EntryNotFound")) => bail!("the hub has no such {thing}"),
        // To a stranger, the hub does not tell a private repository from none.
        (401 | 404, _) => bail!("the hub has no such {thing}; if it is private, {advice}"),
        (403, _) => bail!("the hub forbids the download (403); if the repository is private or gated, {advice}"),
        _ => bail!("the server answers {}", response.status()),
    }
}
