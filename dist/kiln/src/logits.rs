//! `kiln logits`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kiln_gguf::{Gguf, Part};

use crate::model::{self, Model};

#[derive(clap::Args)]
pub struct Logits {
    #[command(flatten)]
    model: Model,
    /// Token ids, separated by commas
    #[arg(long, required = true, value_name = "1,5,9", value_delimiter = ',', value_parser = token_id)]
    tokens: Vec<u32>,
    /// Receives little-endian f32, tokens × vocabulary
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Feed one token at a time, through the decode path
    #[arg(long)]
    step: bool,
}

impl Logits {
    pub fn run(self) -> Result<()> {
        let path = model::path(&self.model.name)?;
        if let Ok(out) = fs::canonicalize(&self.out) {
            let is_out = |part: &Part| fs::canonicalize(&part.path).is_ok_and(|part| part == out);
            ensure!(
                !Gguf::open_without_vocabulary(&path)?.parts().iter().any(is_out),
                "--out would overwrite the model"
            );
        }
        let mut engine = model::loader(self.model.engine.options())?.open(&path, self.tokens.len())?;
        // The file is made with the first row, so a request that is refused leaves an earlier result alone.
        let mut file = None;
        let mut write = |rows: &[f32]| match &mut file {
            None => file.insert(File::create(&self.out)?).write_all(bytemuck::cast_slice(rows)),
            Some(file) => file.write_all(bytemuck::cast_slice(rows)),
        };
        let failure = || format!("cannot write {}", self.out.display());
        engine.logits(&self.tokens, self.step, |rows| write(rows).with_context(failure))
    }
}

fn token_id(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "expected token ids, separated by commas")
}
