//! Brings a model onto the card. Each thread reads a piece into pinned memory, copies it over, and has it packed.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use kiln_gguf::{Gguf, Tensor};

use crate::driver::{Address, Device, DeviceMemory, HostMemory, Stream};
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
}

/// As much of [`Rows`] as is sent at once.
pub struct Piece<'a> {
    pub tensors: &'a [Tensor],
    pub rows: Range<usize>,
    pub to: Address,
}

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

pub fn run(jobs: &[Job], gguf: &Gguf, device: &Device, kernels: &Kernels) -> Result<()> {
    let stream = Stream::new()?;
    let mut pieces = Vec::new();
    for job in jobs {
        match job {
            Job::Vector { values, to } => stream.upload(*to, bytemuck::cast_slice(values))?,
            Job::Rows(rows) => pieces.extend(rows.pieces()),
        }
    }
    let wanted = pieces.iter().map(Piece::bytes).sum::<usize>().div_ceil(BYTES_PER_THREAD);
    let threads = wanted.min(MAX_THREADS).min(std::thread::available_parallelism().map_or(1, usize::from));
    let largest = pieces.iter().map(Piece::bytes).max().unwrap_or(1);
    let next = AtomicUsize::new(0);
    let work = || -> Result<()> {
        device.make_current()?;
        let (mut host, staged, stream) = (HostMemory::new(largest)?, DeviceMemory::new(largest)?, Stream::new()?);
        while let Some(piece) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            piece.send(gguf, kernels, host.get_mut(), staged.address(), &stream)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        work()?;
        others.into_iter().try_for_each(|thread| thread.join().expect("uploading does not panic"))
    })?;
    Ok(stream.synchronize()?)
}

impl Rows {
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

    fn send(&self, gguf: &Gguf, kernels: &Kernels, host: &mut [u8], staged: Address, stream: &Stream) -> Result<()> {
        let host = &mut host[..self.bytes()];
        for (tensor, bytes) in self.tensors.iter().zip(host.chunks_mut(self.bytes() / self.tensors.len())) {
            gguf.read_rows(tensor, self.rows.start, bytes)?;
        }
        // Its tiles are zeros already. That lets smoke have a tensor of 4 GiB which is nearly all untouched.
        if host.iter().all(|&byte| byte == 0) {
            return Ok(());
        }
        self.pack(host, staged, kernels, stream)?;
        Ok(stream.synchronize()?)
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
