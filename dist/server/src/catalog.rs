//! The models that a request may name: the one on the command line, and those in the stores.

use axum::http::StatusCode;
use kiln_store::{Local, Origin, Store};

use crate::error::{Error, Result};

pub struct Catalog {
    pub store: Store,
    /// The command line's model, and how it was spelt there.
    pub first: Option<(Local, String)>,
}

impl Catalog {
    pub(crate) fn first_name(&self) -> Option<&str> {
        self.first.as_ref().map(|(model, _)| &*model.name)
    }

    pub(crate) fn list(&self) -> Vec<Local> {
        let first = self.first_name().and_then(|name| self.find(name).ok());
        let others = self.store.list().into_iter().filter(|model| Some(&*model.name) != self.first_name());
        first.into_iter().chain(others).collect()
    }

    /// A name is only ever compared with those of the catalog. It is never a path, and starts no download.
    pub(crate) fn find(&self, name: &str) -> Result<Local> {
        let found = match self.first.as_ref().filter(|(model, spelt)| is_named(model, name) || name == spelt) {
            // The file may have been replaced since.
            Some((model, _)) if model.origin == Origin::Path => Some(Local::at(&model.path).map_err(Error::internal)?),
            first => self.store.find(first.map_or(name, |(model, _)| &model.name)).map_err(Error::invalid)?,
        };
        found.ok_or_else(|| {
            let message =
                format!("model '{name:.200}' not found; `kiln list` shows the models, and `kiln pull` adds one");
            Error::new(StatusCode::NOT_FOUND, message).about("model").coded("model_not_found")
        })
    }
}

/// Ollama's clients add a tag to a name that has none.
fn is_named(model: &Local, name: &str) -> bool {
    let name = name.strip_suffix(":latest").unwrap_or(name);
    model.name.eq_ignore_ascii_case(name) || model.path.file_name().is_some_and(|file| file == name)
}
