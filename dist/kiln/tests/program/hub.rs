//! A Hugging Face hub on loopback. Like the real one, it redirects each download to storage at another address.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use sha2::{Digest, Sha256};

pub const REPOSITORY: &str = "Owner/Model";
pub const FOLDER: &str = "models--Owner--Model";

pub struct Hub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// In place of a file's SHA-256.
    pub etags: BTreeMap<String, String>,
    /// The token that the repository is private to.
    pub token: Option<String>,
    /// What befalls the next downloads from the storage.
    pub mishaps: VecDeque<Mishap>,
    /// The head of each request to the hub, and to its storage, in lower case.
    pub asked: Vec<String>,
    pub downloads: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum Mishap {
    CutAfter(usize),
    StallAfter(usize),
    Status(u16),
    IgnoresRange,
    FlipsBit,
}

impl Hub {
    pub fn new<'a>(files: impl IntoIterator<Item = (&'a str, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect();
        let state = Arc::new(Mutex::new(State { commit: "1".repeat(40), files, ..State::default() }));
        let storage = listen(&state, State::send_file);
        Self { address: listen(&state, move |state, head| state.answer(head, &storage)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// The bytes of an answer, and whether the connection then stays open and silent.
type Answer = (Vec<u8>, bool);

fn listen(state: &Arc<Mutex<State>>, answer: impl Fn(&mut State, &str) -> Answer + Send + 'static) -> String {
    let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut stalled = Vec::<TcpStream>::new();
        for mut stream in listener.incoming().flatten() {
            stream.set_write_timeout(Some(Duration::from_secs(5))).unwrap();
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let (bytes, stalls) = answer(&mut state.lock().unwrap(), &Vec::from_iter(lines).join("\n"));
            _ = stream.write_all(&bytes);
            stalled.extend(stalls.then_some(stream));
        }
    });
    address
}

fn reply(status: u16, headers: &str, length: usize, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
    [head.as_bytes(), body].concat()
}

fn target(head: &str) -> &str {
    head.split(' ').nth(1).unwrap_or_default()
}

impl State {
    fn answer(&mut self, head: &str, storage: &str) -> Answer {
        self.asked.push(head.to_lowercase());
        let is_allowed =
            self.token.as_ref().is_none_or(|token| head.lines().any(|line| line.ends_with(&format!("Bearer {token}"))));
        let is_listing = target(head).to_lowercase().ends_with("/api/models/owner/model/revision/main");
        let file = target(head).split_once(&format!("/{REPOSITORY}/resolve/{}/", self.commit));
        let file = file
            .and_then(|(_, name)| self.files.iter().enumerate().find(|(_, file)| *file.0 == name.replace("%20", " ")));
        let answer = match file {
            _ if !is_allowed => reply(401, "", 0, b""),
            _ if is_listing => {
                let siblings = Vec::from_iter(self.files.keys().map(|name| serde_json::json!({"rfilename": name})));
                let listing =
                    serde_json::json!({"id": REPOSITORY, "sha": self.commit, "siblings": siblings}).to_string();
                reply(200, "", listing.len(), listing.as_bytes())
            }
            Some((index, (name, bytes))) => {
                let (etag, size) = (self.etags.get(name).cloned().unwrap_or_else(|| sha256(bytes)), bytes.len());
                reply(
                    302,
                    &format!("location: {storage}/{index}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n"),
                    0,
                    b"",
                )
            }
            None => {
                reply(404, "x-error-code: EntryNotFound\r\n".repeat(head.contains("/resolve/").into()).as_str(), 0, b"")
            }
        };
        (answer, false)
    }

    fn send_file(&mut self, head: &str) -> Answer {
        self.downloads.push(head.to_lowercase());
        let index = target(head).rsplit('/').next().unwrap().parse().unwrap();
        let (mut bytes, mishap) = (self.files.values().nth(index).unwrap().clone(), self.mishaps.pop_front());
        let range = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        let (start, size) = (range.filter(|_| !matches!(mishap, Some(Mishap::IgnoresRange))).unwrap_or(0), bytes.len());
        match mishap {
            Some(Mishap::Status(status)) => return (reply(status, "", 0, b""), false),
            Some(Mishap::CutAfter(length) | Mishap::StallAfter(length)) => bytes.truncate(start + length),
            Some(Mishap::FlipsBit) => bytes[size - 1] ^= 1,
            _ => {}
        }
        let (status, range) = if start > 0 {
            (206, format!("content-range: bytes {start}-{}/{size}\r\n", size - 1))
        } else {
            (200, String::new())
        };
        (reply(status, &range, size - start, &bytes[start..]), matches!(mishap, Some(Mishap::StallAfter(_))))
    }
}
