//! PTX text as a tree that borrows from it.

mod body;
mod items;
mod lexer;
mod types;

pub use body::function;
pub use items::{Items, items};
pub use types::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Register,
    Global,
    Shared,
    Local,
    Parameter,
}

/// A declared name. Constant memory counts as global.
#[derive(Clone, Debug)]
pub struct Variable<'a> {
    pub space: Space,
    pub name: &'a str,
    pub ty: Type,
    pub align: u64,
    /// Zero for an array of open length.
    pub bytes: u64,
    /// `%r<9>` declares every `%r` that a number follows.
    pub numbered: bool,
    pub initial: Vec<Operand<'a>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand<'a> {
    Name(&'a str),
    /// An integer, or the bits of a single-precision literal.
    Bits(u64),
    Double(f64),
    Not(Box<Self>),
    /// `[base + offset]`, with or without the brackets.
    Offset(Box<Self>, i64),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Self>),
    /// `0xFF00(address)`: one byte of an address, in an initialiser.
    Masked(u64, Box<Self>),
    /// What `flatten` makes of a name: a virtual register, a label, or the start of dynamic shared memory.
    Register(usize),
    Label(usize),
    DynamicShared,
}

/// Where an instruction is in the PTX text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    pub offset: usize,
    /// In a device function, the offset of the kernel's call that leads to it.
    pub call: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Instruction<'a> {
    pub guard: Option<Operand<'a>>,
    /// With its modifiers, as in `ld.global.u32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    pub origin: Origin,
}

impl<'a> Instruction<'a> {
    pub fn name(&self) -> &'a str {
        self.opcode.split_once('.').map_or(self.opcode, |(name, _)| name)
    }
}

#[derive(Debug)]
pub enum Statement<'a> {
    Declare(Variable<'a>),
    Label(&'a str),
    /// The named list of labels that an indexed branch chooses from.
    Targets(&'a str, Vec<Operand<'a>>),
    Instruction(Instruction<'a>),
    Scope(Vec<Self>),
}

#[derive(Debug, Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    /// From `__launch_bounds__`.
    pub most_threads: Option<u64>,
    pub body: Vec<Statement<'a>>,
}
