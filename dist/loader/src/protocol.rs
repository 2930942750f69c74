//! What a host and its worker say to each other. Both are the same program, so the protocol has no version.
//!
//! A message is a line of JSON. Logits and residual streams follow their line as raw bytes.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};

use kiln_abi::{Footprint, Gpu, Options, Share, Source};
use kiln_model::Outline;
use kiln_sampling::Spellings;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use crate::failure::Failure;
use crate::job::{Event, JobId, Order};
use crate::placement::Assignment;
use crate::select::Version;
use crate::self_test::Case;

/// Each request before `Cancel` ends with one reply that is not `Driver`, `Relay`, `Step` or `Logits`.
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
    /// Drops the model, if there is one. Answered by `Room`.
    Unload,
    /// Answered by `Footprint`.
    Measure(Load),
    OpenModel {
        load: Load,
        #[serde(with = "OutlineForm")]
        outline: Outline,
        helper: Option<Helper>,
        role: Role,
    },
    /// For a peer. Answered by `Stream`.
    Leg(Leg),
    /// Does nothing, so its answer shows that all before it is over.
    Settle,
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
    /// What a peer made of the leader's `Relay`.
    Relayed(Floats),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Driver(Driver),
    Cards(u32),
    Card(Card),
    /// None on the CPU.
    Room(Option<Room>),
    Footprint(#[serde(with = "FootprintForm")] Footprint),
    Stream(Floats),
    /// Asks for the peer with this index to run a leg.
    Relay(usize, Leg),
    Done,
    Failed(Failure),
    /// What one pass through the model did for the jobs. Even with no events, it is a sign of life.
    Step(Vec<(JobId, Event)>),
    /// Whole rows of logits.
    Logits(Floats),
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

/// A card's memory, in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Room {
    pub free: u64,
    /// By the driver, for this worker.
    pub taken: u64,
    pub is_host_memory: bool,
}

/// A model file, and what a worker is to hold of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Load {
    pub model: OsString,
    pub assignment: Assignment,
    pub threads: u32,
}

/// The CPU variant that a card's worker loads too.
#[derive(Debug, Serialize, Deserialize)]
pub struct Helper {
    pub library: OsString,
    /// From this many tokens on, streamed steps run on the card.
    pub streaming_tokens: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Role {
    /// It takes requests, and has the parts before its own run by as many peers.
    Leader {
        peers: usize,
        on_gpu: bool,
    },
    Peer,
}

/// Tokens on their way through the parts of a model.
#[derive(Debug, Serialize, Deserialize)]
pub struct Leg {
    /// To be made first: the two sequences and the length of each.
    pub forks: Vec<[u32; 3]>,
    pub tokens: Vec<u32>,
    /// The sequence, position and length of each.
    pub spans: Vec<[u32; 3]>,
    pub stream: Floats,
}

/// The line has only their count.
#[derive(Debug, Deserialize)]
#[serde(from = "usize")]
pub struct Floats(pub Vec<f32>);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Footprint")]
struct FootprintForm {
    weights: u64,
    caches: u64,
    scratch: u64,
    pinned: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Outline")]
struct OutlineForm {
    width: usize,
    vocabulary: usize,
    steps: usize,
    rewind: u32,
    logit_cap: Option<f32>,
}

impl Load {
    pub fn with_options<T>(&self, gpu: Option<Gpu>, call: impl FnOnce(&Options) -> T) -> T {
        let Assignment { ref sites, context, sequences, chunk_tokens, expert_slots } = self.assignment;
        let holds: Vec<_> = sites.iter().map(|site| site.hold()).collect();
        let (model, share) = (Source::File(self.model.as_ref()), Share { holds: &holds, expert_slots, chunk_tokens });
        call(&Options { model, context, sequences, threads: self.threads, gpu, share })
    }
}

impl From<usize> for Floats {
    fn from(count: usize) -> Self {
        Self(vec![0.0; count])
    }
}

impl Serialize for Floats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.len().serialize(serializer)
    }
}

impl Reply {
    pub fn ends_request(&self) -> bool {
        !matches!(self, Self::Driver(_) | Self::Relay(..) | Self::Step(_) | Self::Logits(..))
    }
}

pub trait Message: Serialize + DeserializeOwned {
    fn floats(&mut self) -> &mut [f32];

    fn write(mut self, to: &mut impl Write) -> io::Result<()> {
        let mut line = serde_json::to_vec(&self)?;
        line.push(b'\n');
        to.write_all(&line)?;
        to.write_all(bytemuck::cast_slice(self.floats()))
    }

    fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let mut line = String::new();
        from.read_line(&mut line)?;
        let mut message: Self = serde_json::from_str(&line)?;
        from.read_exact(bytemuck::cast_slice_mut(message.floats()))?;
        Ok(message)
    }
}

impl Message for Request {
    fn floats(&mut self) -> &mut [f32] {
        match self {
            Self::Leg(Leg { stream, .. }) | Self::Relayed(stream) => &mut stream.0,
            _ => &mut [],
        }
    }
}

impl Message for Reply {
    fn floats(&mut self) -> &mut [f32] {
        match self {
            Self::Relay(_, Leg { stream: floats, .. }) | Self::Stream(floats) | Self::Logits(floats) => &mut floats.0,
            _ => &mut [],
        }
    }
}
