//! What a host and its worker say to each other. Both are the same program, so the protocol has no version.
//!
//! A message is a line of JSON. Logits follow their line as raw bytes.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};

use kiln_sampling::Spellings;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::job::{Event, JobId, Order};
use crate::select::Version;
use crate::self_test::Case;

/// Each request before `Cancel` ends with one reply that is not `Driver`, `Step` or `Logits`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Streams `Driver` once the library is loaded, so that a hang can be put down to it. Ends with `Cards`.
    StartDriver {
        library: OsString,
    },
    /// Answered by `Card`.
    Describe {
        ordinal: u32,
    },
    /// Loads a variant, for the CPU or for the card with this UUID, which was last seen at this ordinal.
    LoadVariant {
        library: OsString,
        card: Option<(String, u32)>,
    },
    SelfTest {
        case: Case,
        threads: u32,
    },
    OpenModel {
        model: OsString,
        context: u32,
        sequences: u32,
        threads: u32,
        /// The model's [`Plan::rewind`](kiln_model::Plan::rewind).
        rewind: u32,
    },
    /// Streams `Logits` for the tokens from `from` on.
    Logits {
        tokens: Vec<u32>,
        from: usize,
        step: bool,
    },
    /// Ends the request in progress early.
    Cancel,
    /// Comes before the first job that has a grammar.
    Spellings(Spellings),
    /// Starts and cancels jobs. The worker streams `Step` for as long as it has any.
    Orders(Vec<Order>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Driver(Driver),
    Cards(u32),
    Card(Card),
    Done,
    Failed(Failure),
    /// What one pass through the model did for the jobs. Even with no events, it is a sign of life.
    Step(Vec<(JobId, Event)>),
    /// Whole rows of logits.
    Logits(usize, #[serde(skip)] Vec<f32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Driver {
    /// The library's file, with links resolved. A real driver's ends in its release number.
    pub file: OsString,
    /// Unknown for a stub.
    pub cuda: Option<Version>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub name: String,
    pub uuid: String,
    pub compute: Version,
    pub memory: u64,
}

impl Reply {
    pub fn ends_request(&self) -> bool {
        !matches!(self, Self::Driver(_) | Self::Step(_) | Self::Logits(..))
    }

    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        write(self, to)?;
        if let Self::Logits(_, logits) = self { to.write_all(bytemuck::cast_slice(logits)) } else { Ok(()) }
    }

    pub fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let mut reply = read(from)?;
        if let Self::Logits(count, logits) = &mut reply {
            *logits = vec![0.0; *count];
            from.read_exact(bytemuck::cast_slice_mut(logits))?;
        }
        Ok(reply)
    }
}

pub fn write(message: &impl Serialize, to: &mut impl Write) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

pub fn read<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
