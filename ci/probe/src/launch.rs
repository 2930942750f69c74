//! Launch files: a kernel, its grid and its arguments.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::element::{Element, Number};

const LARGEST_BUFFER: usize = 8 << 30;

pub struct LaunchFile {
    pub source: PathBuf,
    pub kernel: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: Vec<Argument>,
}

pub enum Argument {
    Scalar(Vec<u8>),
    Input(Vec<u8>),
    Output(Output),
}

pub struct Output {
    pub element: Element,
    pub bytes: usize,
    /// As a share of the largest magnitude.
    pub tolerance: f64,
    pub expected: Option<Vec<u8>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    source: PathBuf,
    kernel: String,
    grid: Vec<u32>,
    block: Vec<u32>,
    #[serde(default)]
    shared_bytes: u32,
    #[serde(default)]
    argument: Vec<WrittenArgument>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenArgument {
    r#type: Element,
    value: Option<Number>,
    count: Option<usize>,
    file: Option<PathBuf>,
    #[serde(default)]
    output: bool,
    tolerance: Option<f64>,
    expect: Option<PathBuf>,
}

impl LaunchFile {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&fs::read_to_string(path)?, path.parent().unwrap_or(path));
        read().with_context(|| format!("in the launch file {}", path.display()))
    }

    /// Paths are relative to `folder`.
    pub fn parse(text: &str, folder: &Path) -> Result<Self> {
        let Written { source, kernel, grid, block, shared_bytes, argument } = toml::from_str(text)?;
        let extent = |name, sizes: Vec<u32>| {
            ensure!(
                (1..=3).contains(&sizes.len()) && !sizes.contains(&0),
                "`{name}` needs one to three positive sizes"
            );
            Ok([0, 1, 2].map(|axis| sizes.get(axis).copied().unwrap_or(1)))
        };
        let resolve = |(number, written): (u64, WrittenArgument)| {
            written.resolve(folder, number).with_context(|| format!("argument {number}"))
        };
        let source = folder.join(source);
        Ok(Self {
            source: source.canonicalize().with_context(|| format!("cannot find {}", source.display()))?,
            kernel,
            grid: extent("grid", grid)?,
            block: extent("block", block)?,
            shared_bytes,
            arguments: (1..).zip(argument).map(resolve).collect::<Result<_>>()?,
        })
    }

    /// Each output, with its argument's number.
    pub fn outputs(&self) -> impl Iterator<Item = (usize, &Output)> {
        (1..).zip(&self.arguments).filter_map(|(number, argument)| match argument {
            Argument::Output(output) => Some((number, output)),
            _ => None,
        })
    }
}

impl WrittenArgument {
    fn resolve(self, folder: &Path, seed: u64) -> Result<Argument> {
        let (element, count, tolerance) = (self.r#type, self.count, self.tolerance.unwrap_or(0.0));
        let counted = count.map(|count| count.saturating_mul(element.bytes()));
        ensure!(counted <= Some(LARGEST_BUFFER), "a buffer may have at most {} GiB", LARGEST_BUFFER >> 30);
        ensure!(tolerance >= 0.0 && tolerance.is_finite(), "`tolerance` must be a number from 0 up");
        let is_compared = self.tolerance.is_some() || self.expect.is_some();
        ensure!(self.output || !is_compared, "`tolerance` and `expect` need `output = true`");
        let load = |file: PathBuf| {
            let path = folder.join(file);
            let (bytes, path) = (fs::read(&path), path.display());
            let bytes = bytes.with_context(|| format!("cannot read {path}"))?;
            let wanted = counted.unwrap_or(bytes.len().next_multiple_of(element.bytes()));
            ensure!(bytes.len() == wanted, "{path} has {} bytes, but the buffer needs {wanted}", bytes.len());
            Ok(bytes)
        };
        Ok(match (self.value, count, self.file, self.output) {
            (Some(value), None, None, false) => Argument::Scalar(element.encode(value)?),
            (Some(_), ..) => bail!("`value` makes a scalar, which has no `count`, `file` or `output`"),
            (None, _, Some(file), false) => Argument::Input(load(file)?),
            (None, Some(count), None, false) => Argument::Input(element.random(count, seed)),
            (None, None, None, false) => bail!("it needs a `value`, a `count` or a `file`"),
            (None, _, Some(_), true) => bail!("an output starts zeroed, so it has no `file`: did you mean `expect`?"),
            (None, _, None, true) => {
                let expected = self.expect.map(load).transpose()?;
                let bytes =
                    counted.or(expected.as_ref().map(Vec::len)).context("an output needs `count` or `expect`")?;
                Argument::Output(Output { element, bytes, tolerance, expected })
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn argument(keys: &str) -> Result<Vec<Argument>, String> {
        let text =
            format!("\u{feff}source = 'Cargo.toml'\r\nkernel = 'k'\ngrid = [1]\nblock = [1]\n[[argument]]\n{keys}");
        let file = LaunchFile::parse(&text, env!("CARGO_MANIFEST_DIR").as_ref());
        file.map(|file| file.arguments).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn scalars_take_their_whole_range() {
        for (keys, bytes) in [
            ("type = 'i16'\nvalue = -2", &[0xfe, 0xff][..]),
            ("type = 'u64'\nvalue = 18446744073709551615", &[0xff; 8]),
            ("type = 'f16'\nvalue = 1", &[0, 0x3c]),
        ] {
            assert!(matches!(&argument(keys).unwrap()[0], Argument::Scalar(given) if given == bytes), "{keys}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (keys, complaint) in [
            ("type = 'u8'\nvalue = 256", "argument 1: 256 does not fit"),
            ("type = 'u32'\nvalue = -1", "does not fit"),
            ("type = 'u32'\nvalue = 1.5", "does not fit"),
            ("type = 'u32'\ncuont = 1", "unknown field `cuont`"),
            ("type = 'u32'\ncount = 9000000000000000000", "at most 8 GiB"),
            ("type = 'u32'\ncount = 1\ntolerance = 0.1", "need `output = true`"),
            ("type = 'u32'\ncount = 1\noutput = true\nexpect = 'Cargo.toml'", "the buffer needs 4"),
        ] {
            let error = argument(keys).err().unwrap();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
