//! `kiln list`.

use std::time::UNIX_EPOCH;

use anyhow::Result;
use indicatif::HumanDuration;
use kiln_store::{Local, Origin, size};
use serde_json::{Value, json};

use crate::{console, model};

const HEADINGS: [&str; 6] = ["NAME", "FAMILY", "TYPE", "SIZE", "FROM", "MODIFIED"];

#[derive(clap::Args)]
pub struct List {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn run(self) -> Result<()> {
        let models = model::store().list();
        if self.json {
            return console::print(&format!("{:#}\n", Value::from_iter(models.iter().map(object))));
        }
        if models.is_empty() {
            console::note("there are no models yet; try `kiln pull HuggingFaceTB/SmolLM2-135M-Instruct`");
            return Ok(());
        }
        let rows = Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(models.iter().map(row)));
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: [usize; HEADINGS.len()] = std::array::from_fn(width);
        rows.iter().try_for_each(|row| {
            let line = String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")));
            console::print(&format!("{}\n", line.trim_end()))
        })
    }
}

fn row(model: &Local) -> [String; HEADINGS.len()] {
    let details = model.details().map(|details| (details.family, details.tensor_type));
    let (family, tensor_type) = details.unwrap_or(("unreadable".into(), "-".into()));
    let age = format!("{} ago", HumanDuration(model.modified.elapsed().unwrap_or_default()));
    [model.name.clone(), family, tensor_type, size(model.bytes), origin(model).into(), age]
        .map(|cell| cell.replace(char::is_control, "?"))
}

fn object(model: &Local) -> Value {
    let details = model.details().ok().map(|details| {
        json!({"format": details.format, "family": details.family, "parameters": details.parameters, "type": details.tensor_type})
    });
    json!({
        "name": model.name,
        "path": model.path.to_string_lossy(),
        "bytes": model.bytes,
        "modified": model.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "from": origin(model),
        "details": details,
    })
}

fn origin(model: &Local) -> &'static str {
    match model.origin {
        Origin::Kiln => "kiln",
        Origin::HuggingFace => "huggingface",
        Origin::Ollama => "ollama",
        Origin::Path => "path",
    }
}
