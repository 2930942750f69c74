//! The files of a model: one, or the parts that `llama-gguf-split` makes, named `NAME-00001-of-00003.gguf` and so on.
//! The first part holds the metadata, and each holds some of the tensors.

use std::fs::{self, File, Metadata};
use std::io::{BufReader, ErrorKind};
#[cfg(unix)]
use std::os::unix::fs::FileExt;
#[cfg(windows)]
use std::os::windows::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::header::{Header, MAX_TENSORS, Vocabulary};
use crate::{Gguf, Tensor};

/// One of a model's files.
pub struct Part {
    pub path: PathBuf,
    /// As it was before any of it was read.
    pub metadata: Metadata,
    pub(crate) file: File,
}

/// What a part says of itself.
#[derive(Clone, Copy, PartialEq)]
struct Label {
    number: u32,
    parts: u32,
    /// In all parts together.
    tensors: u32,
}

/// Opens every part of the model that `path` is any part of, and joins their headers.
pub(crate) fn open(path: &Path, vocabulary: Vocabulary) -> Result<Gguf> {
    let (header, part) = open_one(path, vocabulary)?;
    let Some(given) = Label::of(&header)? else { return Ok(Gguf { header, parts: vec![part], memory: Vec::new() }) };
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&given.ending()));
    let stem = stem.with_context(|| {
        let (Label { number, parts, .. }, ending) = (given, given.ending());
        format!("it is part {number} of {parts}, so its name must end in {ending} for the others to be found")
    })?;

    let (mut whole, mut parts, mut opened) = (Header::default(), Vec::new(), Some((header, part)));
    for label in (1..=given.parts).map(|number| Label { number, ..given }) {
        let name = format!("{stem}{}", label.ending());
        let mut add = || {
            let path = path.with_file_name(&name);
            ensure!(path.try_exists()?, "it is missing; download every part into one folder");
            let (header, part) = opened.take_if(|_| label == given).map_or_else(|| open_one(&path, vocabulary), Ok)?;
            ensure!(Label::of(&header)? == Some(label), "it is another part, or of another model; download it again");
            for tensor in header.tensors.into_values() {
                whole.add(Tensor { part: Some(parts.len()), ..tensor })?;
            }
            ensure!(whole.tensors.len() <= given.tensors as usize, "it has more tensors than the model");
            if parts.is_empty() {
                whole.metadata = header.metadata;
            }
            parts.push(part);
            Ok(())
        };
        add().with_context(|| format!("in part {} of {}, {name}", label.number, label.parts))?;
    }
    let (found, wanted) = (whole.tensors.len(), given.tensors as usize);
    ensure!(found == wanted, "its parts hold {found} of {wanted} tensors, so they are not all of one model");
    Ok(Gguf { header: whole, parts, memory: Vec::new() })
}

fn open_one(path: &Path, vocabulary: Vocabulary) -> Result<(Header, Part)> {
    let part = Part::open(path)?;
    let mut header = Header::read(BufReader::with_capacity(1 << 16, &part.file), part.metadata.len(), vocabulary)?;
    header.tensors.values_mut().for_each(|tensor| tensor.part = Some(0));
    Ok((header, part))
}

impl Part {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        // Asked before opening, which would block on a pipe.
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        let file = File::open(path)?;
        Ok(Self { path: path.into(), metadata: file.metadata()?, file })
    }

    /// Fills `bytes` from the position `start`. Threads may call this at once.
    pub(crate) fn read(&self, mut start: u64, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            #[cfg(unix)]
            let read = self.file.read_at(bytes, start);
            #[cfg(windows)]
            let read = self.file.seek_read(bytes, start);
            match read {
                Ok(0) => bail!("the model file was cut short while in use"),
                Ok(length) => (start, bytes) = (start + length as u64, &mut bytes[length..]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => bail!(error),
            }
        }
        Ok(())
    }
}

impl Label {
    fn of(header: &Header) -> Result<Option<Self>> {
        let Some(parts @ 2..) = header.get("split.count")? else { return Ok(None) };
        let (index, tensors): (u32, u32) = (header.require("split.no")?, header.require("split.tensors.count")?);
        ensure!(index < parts && u64::from(tensors) <= MAX_TENSORS, "the file is damaged: its split counts are absurd");
        Ok(Some(Self { number: index + 1, parts, tensors }))
    }

    fn ending(self) -> String {
        format!("-{:05}-of-{:05}.gguf", self.number, self.parts)
    }
}
