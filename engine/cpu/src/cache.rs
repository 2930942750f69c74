//! The keys and values of one step, if it attends.
//!
//! The pages of all heads for the same positions lie together, so that a sequence takes up memory from one end.

use anyhow::Result;
use kiln_abi::Options;
use kiln_model::plan::Step;

use crate::kernels::attention::{Column, PAGE, page_columns};
use crate::pages::Pages;

pub struct Cache {
    /// By sequence, then by page, then by head.
    columns: Pages<Column>,
    pages: usize,
    heads: usize,
    page_columns: usize,
}

impl Cache {
    pub fn new(step: &Step, options: &Options) -> Result<Self> {
        let pages = (options.context as usize).div_ceil(PAGE);
        let (heads, page_columns) = match step {
            Step::Attention(step) => (step.kv_heads, page_columns(step.head_size)),
            Step::FeedForward(_) | Step::Experts(_) => (0, 0),
        };
        let columns = Pages::new(options.sequences as usize * pages * heads * page_columns, "one layer's cache")?;
        Ok(Self { columns, pages, heads, page_columns })
    }

    /// The place of a head's page among all pages.
    pub fn index(&self, sequence: u32, page: usize, head: usize) -> usize {
        (sequence as usize * self.pages + page) * self.heads + head
    }

    pub fn page(&self, index: usize) -> &[Column] {
        &self.columns[index * self.page_columns..][..self.page_columns]
    }

    /// The pages at `indices`, which must ascend.
    pub fn pages_mut(&mut self, indices: impl Iterator<Item = usize>) -> impl Iterator<Item = &mut [Column]> {
        let (mut pages, mut passed) = (self.columns.chunks_exact_mut(self.page_columns), 0);
        indices.map(move |index| {
            let skipped = index - std::mem::replace(&mut passed, index + 1);
            pages.nth(skipped).expect("the page is within the cache")
        })
    }
}
