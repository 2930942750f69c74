//! A table that stays in its file, since it can be larger than all the rest of a model and a token needs only its row.
//! Each chunk's rows are brought to the card, where they form a small table in the order of its tokens.

use anyhow::Result;
use kiln_gguf::Gguf;
use kiln_model::Chunk;

use crate::driver::{HostMemory, Stream};
use crate::exchange::{Token, post_tokens};
use crate::kernels::Kernels;
use crate::model::Table;
use crate::upload::Piece;

pub struct Lookup {
    rows: HostMemory<u8>,
    /// The chunk's tokens, with their indices for ids.
    pub tokens: HostMemory<Token>,
}

impl Lookup {
    pub fn new(table: &Table, chunk_tokens: usize) -> Result<Self> {
        let rows = HostMemory::new(chunk_tokens * table.tensor.row_bytes())?;
        Ok(Self { rows, tokens: HostMemory::new(chunk_tokens)? })
    }

    pub fn bring(
        &mut self,
        gguf: &Gguf,
        table: &Table,
        chunk: &Chunk,
        kernels: &Kernels,
        stream: &Stream,
    ) -> Result<()> {
        let tensors = std::slice::from_ref(&table.tensor);
        let piece = Piece { tensors, rows: 0..chunk.tokens.len(), to: table.rows.segments[0].tiles };
        let rows = &mut self.rows.get_mut()[..piece.bytes()];
        for (row, &token) in rows.chunks_mut(table.tensor.row_bytes()).zip(&chunk.tokens) {
            gguf.read_rows(&table.tensor, token as usize, row)?;
        }
        post_tokens(&mut self.tokens, chunk, 0..);
        piece.pack(rows, table.staged, kernels, stream)
    }
}
