//! Tokens, and the phrases that both declarations and instructions use.

use anyhow::{Context, Result, bail, ensure};

use super::{Operand, Space, Type, Variable};

/// A token is a word (dots included), a quoted string or one other character. The text ends with an empty token.
/// Line information is skipped like a comment.
#[derive(Clone)]
pub struct Lexer<'a> {
    text: &'a str,
    token: &'a str,
    /// Where `token` starts.
    pub offset: usize,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.') || !byte.is_ascii()
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, offset: usize) -> Self {
        let mut lexer = Self { text, token: "", offset };
        lexer.next();
        lexer
    }

    pub fn peek(&self) -> &'a str {
        self.token
    }

    pub fn next(&mut self) -> &'a str {
        let mut rest = self.text[self.offset + self.token.len()..].trim_ascii_start();
        loop {
            let after = match rest.as_bytes() {
                [b'/', b'/', ..] | [b'.', b'l', b'o', b'c', b' ' | b'\t', ..] => rest.split_once('\n'),
                [b'/', b'*', ..] => rest.split_once("*/"),
                _ => break,
            };
            rest = after.map_or("", |(_, after)| after).trim_ascii_start();
        }
        let bytes = rest.as_bytes();
        let mut length = 0;
        loop {
            match bytes[length..] {
                [b':', b':', ..] => length += 2,
                [byte, ..] if is_word(byte) => length += 1,
                [b'"', ..] if length == 0 => break length = rest[1..].find('"').map_or(rest.len(), |end| end + 2),
                [_, ..] if length == 0 => break length = 1,
                _ => break,
            }
        }
        self.offset = self.text.len() - rest.len();
        std::mem::replace(&mut self.token, &rest[..length])
    }

    pub fn accept(&mut self, token: &str) -> bool {
        let found = self.token == token;
        if found {
            self.next();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.accept(token), "expected `{token}` but found `{}`", self.token);
        Ok(())
    }

    /// Moves past the next `token`.
    pub fn skip_past(&mut self, token: &str) -> Result<()> {
        while !self.accept(token) {
            ensure!(!self.next().is_empty(), "the text ends before `{token}`");
        }
        Ok(())
    }

    /// Names the current line in an error.
    pub fn locate<T>(&self, result: Result<T>) -> Result<T> {
        result.with_context(|| format!("PTX line {}", self.text[..self.offset].matches('\n').count() + 1))
    }

    pub fn number(&mut self) -> Result<u64> {
        match literal(self.next())? {
            Operand::Bits(number) => Ok(number),
            _ => bail!("expected an integer"),
        }
    }

    /// Items between commas, up to and past `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn operand(&mut self) -> Result<Operand<'a>> {
        let first = self.term()?;
        if self.accept("|") {
            return Ok(Operand::List(vec![first, self.term()?]));
        }
        if self.accept("+") || self.token == "-" {
            let Operand::Bits(offset) = self.term()? else { bail!("an offset must be an integer") };
            return Ok(Operand::Offset(first.into(), offset as i64));
        }
        Ok(first)
    }

    fn term(&mut self) -> Result<Operand<'a>> {
        Ok(match self.next() {
            "{" => Operand::List(self.list("}", Self::operand)?),
            "(" => Operand::List(self.list(")", Self::operand)?),
            "!" => Operand::Not(self.term()?.into()),
            "[" => match self.enclosed("]")? {
                address @ Operand::Offset(..) => address,
                base => Operand::Offset(base.into(), 0),
            },
            "-" => match self.term()? {
                Operand::Bits(number) => Operand::Bits(number.wrapping_neg()),
                Operand::Double(number) => Operand::Double(-number),
                _ => bail!("only a number can be negated"),
            },
            "generic" if self.accept("(") => self.enclosed(")")?,
            word if word.starts_with(|first: char| first.is_ascii_digit()) => match literal(word)? {
                Operand::Bits(mask) if self.accept("(") => Operand::Masked(mask, self.enclosed(")")?.into()),
                number => number,
            },
            word if word.bytes().next().is_some_and(is_word) => Operand::Name(word),
            other => bail!("expected an operand but found `{other}`"),
        })
    }

    fn enclosed(&mut self, close: &str) -> Result<Operand<'a>> {
        let operand = self.operand()?;
        self.expect(close)?;
        Ok(operand)
    }

    /// One declared name, from its state space on.
    pub fn variable(&mut self) -> Result<Variable<'a>> {
        let (mut space, mut ty, mut align, mut pointer) = (None, None, None, false);
        while self.token.starts_with('.') {
            for attribute in self.next().split('.').skip(1) {
                match attribute {
                    "ptr" => pointer = true,
                    "attribute" => self.skip_past(")")?, // Managed memory is global memory to a kernel.
                    "align" if pointer => _ = self.number()?,
                    "align" => align = Some(self.number()?),
                    "reg" => space = Some(Space::Register),
                    "global" | "const" => space = space.or(Some(Space::Global)),
                    "shared" => space = space.or(Some(Space::Shared)),
                    "local" => space = space.or(Some(Space::Local)),
                    "param" => space = Some(Space::Parameter),
                    _ => ty = Some(Type::parse(attribute).with_context(|| format!("unknown type `.{attribute}`"))?),
                }
            }
        }
        let (space, ty) = space.zip(ty).context("a declaration needs a state space and a type")?;
        self.declarator(space, ty, align.unwrap_or(ty.bytes() as u64))
    }

    /// Every name of a declaration, up to and past its semicolon.
    pub fn declaration(&mut self) -> Result<Vec<Variable<'a>>> {
        let mut variables = vec![self.variable()?];
        while self.accept(",") {
            variables.push(self.declarator(variables[0].space, variables[0].ty, variables[0].align)?);
        }
        self.expect(";")?;
        Ok(variables)
    }

    fn declarator(&mut self, space: Space, ty: Type, align: u64) -> Result<Variable<'a>> {
        let (name, numbered) = (self.next(), self.accept("<"));
        if numbered {
            self.skip_past(">")?;
        }
        let mut bytes = ty.bytes() as u64;
        while self.accept("[") {
            bytes *= self.list("]", Self::number)?.first().unwrap_or(&0);
        }
        let initial = match self.accept("=").then(|| self.operand()).transpose()? {
            Some(Operand::List(values)) => values,
            value => Vec::from_iter(value),
        };
        bytes = bytes.max((initial.len() * ty.bytes()) as u64);
        Ok(Variable { space, name, ty, align, bytes, numbered, initial })
    }
}

fn literal(word: &str) -> Result<Operand<'static>> {
    let digits = word.trim_end_matches('U');
    let integer = |digits, radix| u64::from_str_radix(digits, radix).ok();
    match digits.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F", digits)) => integer(digits, 16).map(Operand::Bits),
        Some(("0b" | "0B", digits)) => integer(digits, 2).map(Operand::Bits),
        Some(("0d" | "0D", digits)) => integer(digits, 16).map(|bits| Operand::Double(f64::from_bits(bits))),
        _ if digits.contains('.') => digits.parse().ok().map(Operand::Double),
        _ => integer(digits, if digits.starts_with('0') { 8 } else { 10 }).map(Operand::Bits),
    }
    .with_context(|| format!("`{word}` is not a number"))
}
