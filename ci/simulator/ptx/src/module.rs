//! A loaded module, and the kernels decoded from it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Once};

use anyhow::{Context, Result, bail};

use crate::decode::{Action, Program, decode};
use crate::flatten::flatten;
use crate::memory::{Array, Memory, SharedLayout};
use crate::source::Source;
use crate::syntax::{self, Items, Operand, Space, Type};

/// The architecture that PTX was written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// 86 for `sm_86`.
    pub architecture: u32,
    /// Whether it has the suffix `a`, and so runs on that very architecture alone.
    pub specific: bool,
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sm_{}{}", self.architecture, if self.specific { "a" } else { "" })
    }
}

pub struct Module {
    pub target: Target,
    /// The PTX version, such as (8, 7).
    pub version: (u32, u32),
    /// Borrows from `source`, and is dropped before it.
    items: Items<'static>,
    source: Arc<Source>,
    globals: HashMap<String, u64>,
}

impl Module {
    /// Parses `text` and gives its global variables a place in `memory`.
    pub fn load(text: String, memory: &mut Memory) -> Result<Self> {
        // SAFETY: the string's heap buffer is never changed, and `items` is never lent for longer than `self` lives.
        let items = syntax::items(unsafe { &*std::ptr::from_ref(text.as_str()) })?;
        let digits = items.target.trim_matches(|other: char| !other.is_ascii_digit());
        let architecture = digits.parse().context("the PTX names no target")?;
        let target = Target { architecture, specific: items.target.ends_with('a') };
        let (major, minor) = items.version.split_once('.').context("the PTX names no version")?;
        let version = (major.parse()?, minor.parse()?);

        let functions = items.pointed_to.iter().map(|&name| (name.to_owned(), items.functions[name] as u64));
        let mut globals = HashMap::from_iter(functions);
        for variable in items.variables.iter().filter(|variable| variable.space == Space::Global) {
            globals.insert(variable.name.to_owned(), memory.allocate(variable.bytes, variable.name)?);
        }
        let files = items.files.iter().map(|(&number, &path)| (number, path.to_owned())).collect();
        let module = Self { target, version, items, source: Arc::new(Source { text, files }), globals };
        module.reset(memory)?;
        Ok(module)
    }

    /// Gives the global variables their initial values.
    pub fn reset(&self, memory: &mut Memory) -> Result<()> {
        for variable in self.items.variables.iter().filter(|variable| variable.space == Space::Global) {
            let (address, mut bytes) = (self.globals[variable.name], Vec::new());
            for value in &variable.initial {
                bytes.extend(&evaluate(value, variable.ty, &self.globals)?.to_le_bytes()[..variable.ty.bytes()]);
            }
            memory.fill(address, 0, variable.bytes)?;
            memory.write(address, &bytes)?;
        }
        Ok(())
    }

    pub fn kernel_names(&self) -> impl Iterator<Item = &str> {
        self.items.kernels.keys().copied()
    }

    /// Decodes a kernel. Any instruction that the simulator does not know is an error, even if it would never run.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let &offset = self.items.kernels.get(name).with_context(|| format!("the module has no kernel `{name}`"))?;
        let within = || format!("in kernel `{name}`");
        let flat = flatten(&self.source.text, &self.items, &self.globals, offset).with_context(within)?;
        let program = decode(&flat, self.target, |origin| self.source.describe(origin)).with_context(within)?;
        Ok(Kernel {
            name: name.to_owned(),
            program,
            parameters: flat.parameters,
            shared: flat.shared,
            local_bytes: flat.local_bytes.next_multiple_of(16),
            most_threads: flat.most_threads,
            source: self.source.clone(),
        })
    }
}

fn evaluate(value: &Operand, ty: Type, globals: &HashMap<String, u64>) -> Result<u64> {
    Ok(match value {
        Operand::Bits(bits) => *bits,
        Operand::Double(number) if ty == Type::F32 => (*number as f32).to_bits().into(),
        Operand::Double(number) => number.to_bits(),
        Operand::Name(name) => *globals.get(*name).with_context(|| format!("`{name}` has no address"))?,
        Operand::Offset(base, offset) => evaluate(base, ty, globals)?.wrapping_add_signed(*offset),
        Operand::Masked(mask, inner) => (evaluate(inner, ty, globals)? & mask) >> (mask.trailing_zeros() % 64),
        _ => bail!("unknown kind of initialiser"),
    })
}

pub struct Kernel {
    pub name: String,
    pub(crate) program: Program,
    pub(crate) parameters: Vec<Array>,
    pub(crate) shared: SharedLayout,
    pub(crate) local_bytes: u64,
    pub(crate) most_threads: Option<u64>,
    source: Arc<Source>,
}

impl Kernel {
    pub fn parameter_sizes(&self) -> impl Iterator<Item = usize> {
        self.parameters.iter().map(|parameter| (parameter.end - parameter.start) as usize)
    }

    pub fn static_shared_bytes(&self) -> u64 {
        self.shared.static_bytes
    }

    /// Has `report` called with an instruction's offset in the text when it first runs. Branches and instructions at
    /// which lanes meet are left out.
    pub fn watch(&mut self, report: impl Fn(usize) + Clone + Send + Sync + 'static) {
        for (step, origin) in self.program.steps.iter_mut().zip(&self.program.origins) {
            let Action::Run(operation) = &mut step.action else { continue };
            let plain = std::mem::replace(operation, Box::new(|_| Ok(())));
            let (first, offset, report) = (Once::new(), origin.offset, report.clone());
            *operation = Box::new(move |context| {
                first.call_once(|| report(offset));
                plain(context)
            });
        }
    }

    /// The source line and PTX instruction of a step of the program.
    pub(crate) fn describe(&self, step: u32) -> String {
        self.source.describe(self.program.origins[step as usize])
    }
}
