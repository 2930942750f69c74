//! Turns instructions into steps: closures that carry their operands and work on a whole warp.
//!
//! Each family of instructions has a module. An instruction must use up all its modifiers, so that none is ignored.

mod atomic;
mod bits;
mod compare;
mod convert;
mod copy;
mod float;
mod fragment;
mod integer;
mod matrix;
mod mbarrier;
mod minifloat;
mod movement;
mod operands;
mod rounding;
mod transfer;
mod warp;
mod warpgroup;

use std::collections::HashMap;

use anyhow::{Context as _, Result, bail, ensure};

use crate::allocate::{Home, allocate};
use crate::fault::{FaultKind, Outcome};
use crate::flatten::Flat;
use crate::module::Target;
use crate::run::{Context, Place, Predicate, Row, Slot, Value, lanes, per_lane};
use crate::simd::{Operation, specialise};
use crate::syntax::{Instruction, Operand, Origin, Type};

#[derive(Default)]
pub struct Program {
    pub steps: Vec<Step>,
    /// By step.
    pub origins: Vec<Origin>,
    pub constants: Vec<Row>,
    /// How many of each a warp needs.
    pub rows: usize,
    pub predicates: usize,
}

pub struct Step {
    pub guard: Predicate,
    pub action: Action,
}

pub enum Action {
    Run(Operation),
    /// Runs once the lanes named in `members`, or else all lanes, have come.
    Meet {
        members: Option<Slot>,
        meeting: Meeting,
        operation: Operation,
    },
    Jump(u32),
    Exit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meeting {
    /// Lanes exchange values, and so must be at the very same instruction.
    Exchange,
    WarpBarrier,
    BlockBarrier,
}

pub fn decode(flat: &Flat, target: Target, describe: impl Fn(Origin) -> String) -> Result<Program> {
    let allocation = allocate(flat);
    let program =
        Program { rows: allocation.rows as usize, predicates: allocation.predicates as usize, ..Program::default() };
    let mut decoder = Decoder {
        flat,
        target,
        homes: allocation.homes,
        holders: warpgroup::Holders::new(flat),
        constants: HashMap::new(),
        program,
        instruction: &flat.instructions[0],
        modifiers: Vec::new(),
        guard: Predicate::TRUE,
    };
    let mut starts = Vec::new();
    for (index, instruction) in flat.instructions.iter().enumerate() {
        starts.push(decoder.program.steps.len() as u32);
        if !matches!(instruction.operands[..], [Operand::Label(label)] if flat.labels[label] == index + 1) {
            let unknown = || format!("cannot simulate `{}` at {}", instruction.opcode, describe(instruction.origin));
            decoder.instruction(instruction).with_context(unknown)?;
        }
    }
    for step in &mut decoder.program.steps {
        if let Action::Jump(target) = &mut step.action {
            *target = starts[*target as usize];
        }
    }
    Ok(decoder.program)
}

struct Decoder<'a> {
    flat: &'a Flat<'a>,
    target: Target,
    homes: Vec<Home>,
    holders: warpgroup::Holders,
    constants: HashMap<u32, Slot>,
    program: Program,
    instruction: &'a Instruction<'a>,
    /// The instruction's modifiers that are not yet accounted for.
    modifiers: Vec<&'a str>,
    guard: Predicate,
}

impl<'a> Decoder<'a> {
    fn instruction(&mut self, instruction: &'a Instruction<'a>) -> Result<()> {
        self.instruction = instruction;
        self.modifiers.extend(instruction.opcode.split('.').skip(1));
        self.guard = instruction.guard.as_ref().map_or(Ok(Predicate::TRUE), |guard| self.predicate_of(guard))?;
        self.guard_held_registers();
        let name = instruction.name();
        match name {
            "bra" | "exit" | "trap" | "brkpt" => self.control(name),
            "mov" => self.move_(),
            "cvta" | "isspacep" => self.address_space(name),
            "cvt" => self.convert(),
            "setp" | "set" => self.compare(name),
            "selp" | "slct" => self.select(name),
            "and" | "or" | "xor" | "not" | "cnot" | "lop3" => self.logic(name),
            "shl" | "shr" | "shf" => self.shift(name),
            "prmt" | "bfe" | "bfi" | "bfind" | "brev" | "clz" | "popc" | "fns" | "bmsk" | "szext" => {
                self.bit_field(name)
            }
            "dp4a" | "dp2a" => self.dot_product(name),
            "vadd2" | "vsub2" | "vavrg2" | "vabsdiff2" | "vmin2" | "vmax2" | "vset2" | "vadd4" | "vsub4" | "vavrg4"
            | "vabsdiff4" | "vmin4" | "vmax4" | "vset4" => self.video(name),
            "ld" | "ldu" | "st" => self.transfer(name == "st"),
            "atom" | "red" => self.atomic(name == "atom"),
            "membar" | "fence" => self.fence(),
            "prefetch" => self.prefetch(),
            "prefetchu" | "createpolicy" | "setmaxnreg" | "pmevent" | "nanosleep" => self.hint(name),
            "cp" => self.copy(),
            "mbarrier" => self.mbarrier(),
            "griddepcontrol" => self.grid_dependency(),
            "bar" | "barrier" => self.barrier(),
            "shfl" => self.shuffle(),
            "vote" | "match" | "redux" | "elect" | "activemask" => self.poll_lanes(name),
            "ldmatrix" | "stmatrix" | "movmatrix" => self.move_matrix(name),
            "mma" => self.multiply_matrix(),
            "wmma" => self.warp_matrix(),
            "wgmma" => self.warpgroup(),
            "add" | "min" | "max" if let Some(pair) = self.choice(&["u16x2", "s16x2"]) => self.integer_pair(name, pair),
            _ => match self.ty().context("unknown instruction")? {
                ty if ty.is_integer() => self.integer(name, ty),
                ty => self.float(name, ty),
            },
        }?;
        ensure!(self.modifiers.is_empty(), "unknown modifier `.{}`", self.modifiers[0]);
        Ok(())
    }

    fn control(&mut self, name: &str) -> Result<()> {
        self.flag("uni");
        match (name, &self.instruction.operands[..]) {
            ("bra", &[Operand::Label(label)]) => self.push(Action::Jump(self.flat.labels[label] as u32)),
            ("bra", _) => bail!("unknown label"),
            ("exit", _) => self.push(Action::Exit),
            (_, operands) => {
                let what = if let [Operand::Name(cause)] = operands { format!("trap: {cause}") } else { "trap".into() };
                self.run(move |context| Err(context.fault(FaultKind::Trap, context.registers.leader(), &what)));
            }
        }
        Ok(())
    }

    /// Instructions that change timing alone.
    fn hint(&mut self, name: &str) -> Result<()> {
        match name {
            "nanosleep" => self.run(|context| {
                context.warp.polled = true;
                Ok(())
            }),
            "setmaxnreg" => self.needs_hopper()?,
            _ => {}
        }
        self.modifiers.clear();
        Ok(())
    }

    fn needs(&self, architecture: u32) -> Result<()> {
        ensure!(self.target.architecture >= architecture, "it needs sm_{architecture}, not {}", self.target);
        Ok(())
    }

    fn needs_hopper(&self) -> Result<()> {
        ensure!(self.target == Target { architecture: 90, specific: true }, "it needs sm_90a, not {}", self.target);
        Ok(())
    }

    /// Uses up the first modifier that `parse` accepts.
    fn take<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(index, word)| Some((index, parse(word)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    fn choice(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take(|word| choices.contains(&word).then_some(word))
    }

    fn required(&mut self, choices: &[&str]) -> Result<&'a str> {
        self.choice(choices).with_context(|| format!("it is simulated only with one of .{}", choices.join(" .")))
    }

    fn flag(&mut self, name: &str) -> bool {
        self.choice(&[name]).is_some()
    }

    fn ty(&mut self) -> Result<Type> {
        self.take(Type::parse).context("unknown type")
    }

    fn push(&mut self, action: Action) {
        self.program.steps.push(Step { guard: self.guard, action });
        self.program.origins.push(self.instruction.origin);
    }

    /// Adds a step that gains little from vector instructions.
    fn run(&mut self, operation: impl Fn(&mut Context) -> Outcome + Send + Sync + 'static) {
        self.push(Action::Run(Box::new(operation)));
    }

    fn meet(&mut self, members: Option<Slot>, operation: Operation) {
        self.push(Action::Meet { members, meeting: Meeting::Exchange, operation });
    }

    /// Adds a vectorised step that computes `target` from `sources` in each lane.
    fn map<A: Value, B: Value, C: Value, D: Value>(
        &mut self,
        target: Place,
        [a, b, c]: [Place; 3],
        function: impl Fn(A, B, C) -> D + Send + Sync + 'static,
    ) {
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |Context { registers, .. }, _| {
                let (a, b, c) = (registers.get(a), registers.get(b), registers.get(c));
                registers.set(target, per_lane!(lane => function(a[lane], b[lane], c[lane])));
                Ok(())
            },
        )));
    }

    fn ternary<A: Value, B: Value, C: Value, D: Value>(
        &mut self,
        function: impl Fn(A, B, C) -> D + Send + Sync + 'static,
    ) -> Result<()> {
        let (target, sources) = (self.target(0)?, self.sources()?);
        self.map(target, sources, function);
        Ok(())
    }

    fn binary<A: Value, B: Value, D: Value>(
        &mut self,
        function: impl Fn(A, B) -> D + Send + Sync + 'static,
    ) -> Result<()> {
        self.ternary(move |a, b, ()| function(a, b))
    }

    fn unary<A: Value, D: Value>(&mut self, function: impl Fn(A) -> D + Send + Sync + 'static) -> Result<()> {
        self.ternary(move |a, (), ()| function(a))
    }

    /// Adds a step for a rare instruction, computed a lane at a time on raw bits.
    fn scalar(&mut self, function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Result<()> {
        self.scalar_boxed(Box::new(function))
    }

    fn scalar_boxed(&mut self, function: Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>) -> Result<()> {
        let (target, sources) = (self.target(0)?, self.sources::<4>()?);
        self.run(move |Context { registers, .. }| {
            let ([a, b, c, d], mut results) = (sources.map(|source| registers.get::<u64>(source)), [0u64; 32]);
            lanes(registers.mask).for_each(|lane| results[lane] = function([a[lane], b[lane], c[lane], d[lane]]));
            registers.set(target, results);
            Ok(())
        });
        Ok(())
    }
}

/// Evaluates `$body` with `$T` as the Rust type of `$ty`: one of those listed, or any integer of 16 bits or more.
macro_rules! with_integer {
    ($ty:expr, $T:ident => $body:expr) => {
        with_integer!($ty, $T in [u16, u32, u64, i16, i32, i64] => $body)
    };
    ($ty:expr, $T:ident in [$($rust:ty),*] => $body:expr) => {
        match $ty {
            $(ty if (ty.bits(), ty.is_signed()) == (<$rust>::BITS, <$rust>::MIN != 0) => {
                type $T = $rust;
                $body
            })*
            other => anyhow::bail!("{other:?} is not a type that it takes"),
        }
    };
}
use with_integer;
