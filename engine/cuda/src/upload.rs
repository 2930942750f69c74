//! Brings a model onto the card. Each thread reads a piece into pinned memory, copies it over, and has it packed.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use kiln_gguf::{Gguf, Tensor};

use crate::arena::Arena;
use crate::driver::{Address, Device, HostMemory, Stream};
use crate::kernels::Kernels;
use crate::model::{TILE_COLUMNS, TILE_ROWS};

const PIECE_BYTES: usize = 2 << 20;
const MAX_THREADS: usize = 12;
/// Less than this is not worth another thread's pinned memory.
const BYTES_PER_THREAD: usize = 64 << 20;

pub enum Job {
    Vector { values: Vec<f32>, to: Address },
    Rows(Rows),
}

/// Rows of one tensor, or the same rows of two that share tiles.
pub struct Rows {
    pub tensors: Vec<Tensor>,
    pub rows: Range<usize>,
    pub to: Address,
    /// The bytes of a row of tiles.
    pub band_bytes: usize,
    pub memory: Destination,
}

/// The kind of memory that tiles go to. Packing leaves out what is zero.
#[derive(Clone, Copy)]
pub enum Destination {
    Zeroed,
    /// On the card, and with other tiles in it.
    Used,
    /// Pinned, which a kernel's scattered stores reach slowly.
    Host,
}

/// As much of [`Rows`] as is sent at once.
pub struct Piece<'a> {
    pub tensors: &'a [Tensor],
    pub rows: Range<usize>,
    pub to: Address,
}

/// Room on the card for each thread: for a piece as the file has it, and for tiles on their way to host memory.
pub struct Staging {
    piece_bytes: usize,
    rooms: Vec<[Address; 2]>,
}

pub struct Uploader {
    staging: Staging,
    /// Each thread's own, made when it first runs.
    tools: Vec<Mutex<Option<Tools>>>,
}

type Tools = (HostMemory<u8>, Stream);

#[repr(C)]
struct PackArguments {
    tiles: Address,
    upper: Address,
    lower: Address,
    upper_rows: u32,
    lower_rows: u32,
    rows_per_tile: u32,
    row_bytes: u32,
    columns: u32,
}

impl Job {
    pub fn bound_for(self, memory: Destination) -> Self {
        if let Self::Rows(rows) = self { Self::Rows(Rows { memory, ..rows }) } else { self }
    }

    /// Each piece, with the rows that it is of.
    fn pieces(&self) -> impl Iterator<Item = (Piece<'_>, &Rows)> {
        let rows = if let Self::Rows(rows) = self { Some(rows) } else { None };
        rows.into_iter().flat_map(|rows| rows.pieces().map(move |piece| (piece, rows)))
    }
}

impl Staging {
    pub fn place<'a>(jobs: impl Iterator<Item = &'a Job>, arena: &mut Arena) -> Self {
        let (mut total, mut piece_bytes, mut tile_bytes) = (0, 1, 0);
        for (piece, rows) in jobs.flat_map(Job::pieces) {
            total += piece.bytes();
            piece_bytes = piece_bytes.max(piece.bytes());
            if let Destination::Host = rows.memory {
                tile_bytes = tile_bytes.max(rows.tile_bytes(&piece));
            }
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = total.div_ceil(BYTES_PER_THREAD).clamp(1, MAX_THREADS.min(cores));
        let room = |_| [piece_bytes, tile_bytes].map(|bytes| arena.reserve("staging", bytes));
        Self { piece_bytes, rooms: (0..threads).map(room).collect() }
    }
}

impl Uploader {
    pub fn new(staging: Staging) -> Self {
        Self { tools: staging.rooms.iter().map(|_| Mutex::default()).collect(), staging }
    }

    /// Returns once the jobs are done. It waits for no other work of the card.
    pub fn run(&self, jobs: &[Job], gguf: &Gguf, device: &Device, kernels: &Kernels) -> Result<()> {
        let pieces: Vec<_> = jobs.iter().flat_map(Job::pieces).collect();
        let next = AtomicUsize::new(0);
        let work = |thread: usize| -> Result<()> {
            device.make_current()?;
            let mut tools = self.tools[thread].lock().expect("uploading does not panic");
            let (host, stream) = match &mut *tools {
                Some(tools) => tools,
                none => none.insert((HostMemory::new(self.staging.piece_bytes)?, Stream::new()?)),
            };
            for job in jobs.iter().filter(|_| thread == 0) {
                if let Job::Vector { values, to } = job {
                    stream.upload(*to, bytemuck::cast_slice(values))?;
                }
            }
            while let Some((piece, rows)) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
                rows.send(piece, piece.read(gguf, host.get_mut())?, self.staging.rooms[thread], kernels, stream)?;
                stream.synchronize()?;
            }
            Ok(stream.synchronize()?)
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..self.tools.len()).map(|thread| scope.spawn(move || work(thread))).collect();
            work(0)?;
            others.into_iter().try_for_each(|thread| thread.join().expect("uploading does not panic"))
        })
    }
}

impl Rows {
    fn tile_bytes(&self, piece: &Piece) -> usize {
        (piece.rows.len() * piece.tensors.len()).div_ceil(TILE_ROWS) * self.band_bytes
    }

    /// Starts sending one of its pieces, which has been read into `bytes`, by way of a thread's room.
    fn send(&self, piece: &Piece, bytes: &[u8], room: [Address; 2], kernels: &Kernels, stream: &Stream) -> Result<()> {
        let ([staged, tiles], tile_bytes) = (room, self.tile_bytes(piece));
        let pack_over = |to| {
            stream.zero(to, tile_bytes)?;
            Piece { to, rows: piece.rows.clone(), ..*piece }.pack(bytes, staged, kernels, stream)
        };
        match self.memory {
            // That lets smoke have a tensor of 4 GiB which is nearly all untouched.
            Destination::Zeroed if bytes.iter().all(|&byte| byte == 0) => Ok(()),
            Destination::Zeroed => piece.pack(bytes, staged, kernels, stream),
            Destination::Used => pack_over(piece.to),
            Destination::Host => pack_over(tiles).and_then(|()| Ok(stream.copy(piece.to, tiles, tile_bytes)?)),
        }
    }

    fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let bands = (PIECE_BYTES / (TILE_ROWS * self.tensors[0].row_bytes())).max(1);
        let step = bands * TILE_ROWS / self.tensors.len();
        self.rows.clone().step_by(step).enumerate().map(move |(index, first)| Piece {
            tensors: &self.tensors,
            rows: first..self.rows.end.min(first + step),
            to: self.to + (index * bands * self.band_bytes) as Address,
        })
    }
}

impl Piece<'_> {
    pub fn bytes(&self) -> usize {
        self.tensors.len() * self.rows.len() * self.tensors[0].row_bytes()
    }

    fn read<'h>(&self, gguf: &Gguf, host: &'h mut [u8]) -> Result<&'h [u8]> {
        let host = &mut host[..self.bytes()];
        for (tensor, bytes) in self.tensors.iter().zip(host.chunks_mut(self.bytes() / self.tensors.len())) {
            gguf.read_rows(tensor, self.rows.start, bytes)?;
        }
        Ok(host)
    }

    /// Starts turning its bytes, as the file has them, into tiles. `host` must stay as it is until that is done.
    pub fn pack(&self, host: &[u8], staged: Address, kernels: &Kernels, stream: &Stream) -> Result<()> {
        stream.upload(staged, host)?;
        let (first, rows, row_bytes) = (&self.tensors[0], self.rows.len(), self.tensors[0].row_bytes());
        let rows_per_tile = TILE_ROWS / self.tensors.len();
        let (lower_start, lower_rows) =
            if self.tensors.len() == 2 { (rows, rows) } else { (TILE_ROWS / 2, rows.saturating_sub(TILE_ROWS / 2)) };
        let arguments = PackArguments {
            tiles: self.to,
            upper: staged,
            lower: staged + (lower_start * row_bytes) as Address,
            upper_rows: rows as u32,
            lower_rows: lower_rows as u32,
            rows_per_tile: rows_per_tile as u32,
            row_bytes: row_bytes as u32,
            columns: first.shape[0] as u32,
        };
        let grid = [rows.div_ceil(rows_per_tile), first.shape[0].div_ceil(TILE_COLUMNS), 1];
        kernels.get(&format!("pack_{}", first.format))?.launch(stream, grid, &arguments)
    }
}
