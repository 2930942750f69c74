//! A module's top level. Function bodies are only located, and parsed when a kernel needs them.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};

use super::lexer::Lexer;
use super::{Operand, Variable};

#[derive(Default)]
pub struct Items<'a> {
    pub version: &'a str,
    pub target: &'a str,
    pub variables: Vec<Variable<'a>>,
    /// Where each kernel's and device function's definition starts in the text.
    pub kernels: HashMap<&'a str, usize>,
    pub functions: HashMap<&'a str, usize>,
    /// The device functions whose addresses are taken.
    pub pointed_to: BTreeSet<&'a str>,
    pub files: HashMap<u32, &'a str>,
}

pub fn items(text: &str) -> Result<Items<'_>> {
    let (mut items, mut lexer) = (Items::default(), Lexer::new(text, 0));
    while !lexer.peek().is_empty() {
        let result = items.add(&mut lexer);
        lexer.locate(result)?;
    }
    for value in items.variables.iter().flat_map(|variable| &variable.initial) {
        if let Operand::Name(name) = value {
            items.pointed_to.insert(name);
        }
    }
    items.pointed_to.retain(|name| items.functions.contains_key(name));
    Ok(items)
}

impl<'a> Items<'a> {
    fn add(&mut self, lexer: &mut Lexer<'a>) -> Result<()> {
        if matches!(lexer.peek(), ".global" | ".const" | ".shared") {
            self.variables.extend(lexer.declaration()?);
            return Ok(());
        }
        match lexer.next() {
            ".version" => self.version = lexer.next(),
            ".target" => self.target = lexer.next(),
            ".address_size" => ensure!(lexer.number()? == 64, "only 64-bit addresses are simulated"),
            ".visible" | ".extern" | ".weak" | ".common" => {}
            ".file" => _ = self.files.insert(lexer.number()? as u32, lexer.next().trim_matches('"')),
            "," => _ = lexer.next(), // More about the target or the file.
            ".section" => lexer.skip_past("}")?,
            ".pragma" => lexer.skip_past(";")?,
            ".entry" => self.kernels.extend(skip_function(lexer, &mut self.pointed_to)?),
            ".func" => self.functions.extend(skip_function(lexer, &mut self.pointed_to)?),
            other => bail!("unknown directive `{other}`"),
        }
        Ok(())
    }
}

/// Gives a definition's name and offset, or nothing for a prototype. Notes the symbols that end a statement.
fn skip_function<'a>(lexer: &mut Lexer<'a>, symbols: &mut BTreeSet<&'a str>) -> Result<Option<(&'a str, usize)>> {
    let offset = lexer.offset;
    if lexer.accept("(") {
        lexer.skip_past(")")?;
    }
    let (name, mut depth) = (lexer.next(), 0);
    loop {
        match lexer.next() {
            ";" if depth == 0 => return Ok(None),
            "}" if depth == 1 => return Ok(Some((name, offset))),
            "{" => depth += 1,
            "}" => depth -= 1,
            "" => bail!("the text ends inside `{name}`"),
            word if lexer.peek() == ";" && word.starts_with(|first: char| first == '_' || first.is_alphabetic()) => {
                symbols.insert(word);
            }
            _ => {}
        }
    }
}
