//! Makes a kernel one list of instructions: inlines its calls, resolves its names and lays out its variables.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use crate::memory::{Array, LOCAL_WINDOW, PARAMETER_WINDOW, SharedLayout};
use crate::syntax::{self, Function, Instruction, Items, Operand, Origin, Space, Statement, Type, Variable};

/// Recursion is unrolled this far, and a thread that goes deeper traps.
const DEEPEST_RECURSION: usize = 12;
const MOST_INSTRUCTIONS: usize = 4 << 20;

#[derive(Default)]
pub struct Flat<'a> {
    pub instructions: Vec<Instruction<'a>>,
    /// Each label's index in `instructions`.
    pub labels: Vec<usize>,
    /// Each virtual register's type.
    pub registers: Vec<Type>,
    pub parameters: Vec<Array>,
    pub shared: SharedLayout,
    pub local_bytes: u64,
    pub most_threads: Option<u64>,
}

pub fn flatten<'a>(
    text: &'a str,
    items: &Items<'a>,
    globals: &HashMap<String, u64>,
    offset: usize,
) -> Result<Flat<'a>> {
    let kernel = syntax::function(text, offset)?;
    let mut flattener = Flattener {
        text,
        items,
        globals,
        flat: Flat { most_threads: kernel.most_threads, ..Flat::default() },
        parsed: HashMap::new(),
        shared: HashMap::new(),
        calls: Vec::new(),
        local_top: 0,
    };
    let (mut arguments, mut end) = (Vec::new(), 0u64);
    for parameter in &kernel.parameters {
        let start = end.next_multiple_of(parameter.align);
        end = start + parameter.bytes;
        flattener.flat.parameters.push(Array { name: parameter.name.into(), start, end });
        arguments.push(Operand::Bits(PARAMETER_WINDOW + start));
    }
    flattener.inline(&kernel, arguments, Origin::default())?;
    flattener.emit(None, "exit", Vec::new(), Origin { offset, call: None });
    Ok(flattener.flat)
}

struct Flattener<'a, 'm> {
    text: &'a str,
    items: &'m Items<'a>,
    globals: &'m HashMap<String, u64>,
    flat: Flat<'a>,
    parsed: HashMap<usize, Rc<Function<'a>>>,
    /// A shared variable exists once, however often its function is inlined.
    shared: HashMap<&'a str, Operand<'a>>,
    calls: Vec<Call<'a>>,
    local_top: u64,
}

/// A function that is being inlined.
struct Call<'a> {
    name: &'a str,
    scopes: Vec<Scope<'a>>,
    end: usize,
    site: Origin,
}

#[derive(Default)]
struct Scope<'a> {
    names: HashMap<&'a str, Operand<'a>>,
    numbered: HashMap<&'a str, Type>,
}

impl<'a> Flattener<'a, '_> {
    fn inline(&mut self, function: &Function<'a>, arguments: Vec<Operand<'a>>, site: Origin) -> Result<()> {
        let formals = function.results.iter().chain(&function.parameters).map(|variable| variable.name);
        let scope = Scope { names: formals.zip(arguments).collect(), ..Scope::default() };
        let end = self.label();
        self.calls.push(Call { name: function.name, scopes: vec![scope], end, site });
        self.scope(&function.body)?;
        self.calls.pop();
        self.place(end);
        Ok(())
    }

    fn call(&mut self) -> &mut Call<'a> {
        self.calls.last_mut().expect("statements are inside a function")
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.call().scopes.last_mut().expect("a function has a scope")
    }

    fn label(&mut self) -> usize {
        self.flat.labels.push(0);
        self.flat.labels.len() - 1
    }

    fn place(&mut self, label: usize) {
        self.flat.labels[label] = self.flat.instructions.len();
    }

    fn register(&mut self, ty: Type) -> Operand<'a> {
        self.flat.registers.push(ty);
        Operand::Register(self.flat.registers.len() - 1)
    }

    fn emit(&mut self, guard: Option<Operand<'a>>, opcode: &'a str, operands: Vec<Operand<'a>>, origin: Origin) {
        self.flat.instructions.push(Instruction { guard, opcode, operands, origin });
    }

    fn scope(&mut self, statements: &[Statement<'a>]) -> Result<()> {
        let local_top = self.local_top;
        self.call().scopes.push(Scope::default());
        for statement in statements {
            if let Statement::Label(name) = statement {
                let label = Operand::Label(self.label());
                self.innermost().names.insert(name, label);
            }
        }
        for statement in statements {
            match statement {
                Statement::Declare(variable) if variable.numbered => {
                    self.innermost().numbered.insert(variable.name, variable.ty);
                }
                Statement::Declare(variable) => {
                    let meaning = self.declare(variable)?;
                    self.innermost().names.insert(variable.name, meaning);
                }
                Statement::Label(name) => {
                    if let Operand::Label(label) = self.look_up(name)? {
                        self.place(label);
                    }
                }
                Statement::Targets(name, labels) => {
                    let labels = Operand::List(self.resolve_all(labels)?);
                    self.innermost().names.insert(name, labels);
                }
                Statement::Instruction(instruction) => self.instruction(instruction)?,
                Statement::Scope(inner) => self.scope(inner)?,
            }
        }
        self.call().scopes.pop();
        self.local_top = local_top;
        Ok(())
    }

    fn declare(&mut self, variable: &Variable<'a>) -> Result<Operand<'a>> {
        Ok(match variable.space {
            Space::Register => self.register(variable.ty),
            // A call's arguments and results travel through local memory.
            Space::Local | Space::Parameter => {
                let start = self.local_top.next_multiple_of(variable.align.max(16));
                self.local_top = start + variable.bytes;
                self.flat.local_bytes = self.flat.local_bytes.max(self.local_top);
                Operand::Bits(LOCAL_WINDOW + start)
            }
            Space::Shared if variable.bytes == 0 => Operand::DynamicShared,
            Space::Shared => {
                let place = || Operand::Bits(self.flat.shared.place(variable.name, variable.bytes, variable.align));
                self.shared.entry(variable.name).or_insert_with(place).clone()
            }
            Space::Global => Operand::Bits(*self.globals.get(variable.name).context("a global inside a function")?),
        })
    }

    /// A function's address is its offset in the text. Special registers and `_` stay names.
    fn look_up(&mut self, name: &'a str) -> Result<Operand<'a>> {
        let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
        for depth in (0..self.call().scopes.len()).rev() {
            let scope = &self.call().scopes[depth];
            if let Some(meaning) = scope.names.get(name) {
                return Ok(meaning.clone());
            }
            if let Some(&ty) = scope.numbered.get(stem) {
                let register = self.register(ty);
                self.call().scopes[depth].names.insert(name, register.clone());
                return Ok(register);
            }
        }
        let variable = self.items.variables.iter().find(|variable| variable.name == name);
        let function = self.items.functions.get(name).map(|&offset| Operand::Bits(offset as u64));
        variable.map_or(Ok(function.unwrap_or(Operand::Name(name))), |variable| self.declare(variable))
    }

    fn resolve(&mut self, operand: &Operand<'a>) -> Result<Operand<'a>> {
        Ok(match operand {
            Operand::Name(name) => self.look_up(name)?,
            Operand::Not(inner) => Operand::Not(self.resolve(inner)?.into()),
            Operand::Offset(base, offset) => Operand::Offset(self.resolve(base)?.into(), *offset),
            Operand::List(items) => Operand::List(self.resolve_all(items)?),
            literal => literal.clone(),
        })
    }

    fn resolve_all(&mut self, operands: &[Operand<'a>]) -> Result<Vec<Operand<'a>>> {
        operands.iter().map(|operand| self.resolve(operand)).collect()
    }

    fn instruction(&mut self, instruction: &Instruction<'a>) -> Result<()> {
        ensure!(self.flat.instructions.len() < MOST_INSTRUCTIONS, "over {MOST_INSTRUCTIONS} instructions once inlined");
        let guard = instruction.guard.as_ref().map(|guard| self.resolve(guard)).transpose()?;
        let operands = self.resolve_all(&instruction.operands)?;
        let origin = Origin { call: self.calls.get(1).map(|outermost| outermost.site.offset), ..instruction.origin };
        match (instruction.name(), &operands[..]) {
            ("ret", _) if self.calls.len() == 1 => self.emit(guard, "exit", operands, origin),
            ("ret", _) => {
                let end = Operand::Label(self.call().end);
                self.emit(guard, "bra", vec![end], origin);
            }
            ("brx", [index, Operand::List(targets)]) if guard.is_none() => {
                let chosen = self.register(Type::Predicate);
                for (number, target) in (0..).zip(targets) {
                    self.emit(None, "setp.eq.u32", vec![chosen.clone(), index.clone(), Operand::Bits(number)], origin);
                    self.emit(Some(chosen.clone()), "bra", vec![target.clone()], origin);
                }
                self.trap("an indexed branch past its table", origin);
            }
            ("call", _) => {
                let after = self.label();
                if let Some(guard) = guard {
                    self.emit(Some(Operand::Not(guard.into())), "bra", vec![Operand::Label(after)], origin);
                }
                self.enter(&operands, origin)?;
                self.place(after);
            }
            _ => self.emit(guard, instruction.opcode, operands, origin),
        }
        Ok(())
    }

    fn trap(&mut self, cause: &'a str, origin: Origin) {
        self.emit(None, "trap", vec![Operand::Name(cause)], origin);
    }

    fn enter(&mut self, operands: &[Operand<'a>], site: Origin) -> Result<()> {
        let lists =
            operands.iter().filter_map(|operand| if let Operand::List(items) = operand { Some(items) } else { None });
        let arguments: Vec<_> = lists.flatten().cloned().collect();
        match operands
            .iter()
            .find(|operand| !matches!(operand, Operand::List(_)))
            .context("a call names no function")?
        {
            Operand::Name("vprintf") => {}
            Operand::Name("__assertfail") => self.trap("a failed assertion", site),
            Operand::Name(name) => bail!("`{name}` has no body"),
            &Operand::Bits(offset) => self.enter_at(offset as usize, arguments, site)?,
            pointer => {
                let (differs, after) = (self.register(Type::Predicate), self.label());
                for offset in self.items.pointed_to.iter().map(|name| self.items.functions[name]) {
                    let next = self.label();
                    self.emit(
                        None,
                        "setp.ne.u64",
                        vec![differs.clone(), pointer.clone(), Operand::Bits(offset as u64)],
                        site,
                    );
                    self.emit(Some(differs.clone()), "bra", vec![Operand::Label(next)], site);
                    self.enter_at(offset, arguments.clone(), site)?;
                    self.emit(None, "bra", vec![Operand::Label(after)], site);
                    self.place(next);
                }
                self.trap("a call through a pointer to no function", site);
                self.place(after);
            }
        }
        Ok(())
    }

    fn enter_at(&mut self, offset: usize, arguments: Vec<Operand<'a>>, site: Origin) -> Result<()> {
        let function = match self.parsed.entry(offset) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(room) => room.insert(syntax::function(self.text, offset)?.into()).clone(),
        };
        if function.results.len() + function.parameters.len() != arguments.len() {
            self.trap("a call with the wrong number of arguments", site);
        } else if self.calls.iter().filter(|call| call.name == function.name).count() == DEEPEST_RECURSION {
            self.trap("recursion deeper than the simulator follows", site);
        } else {
            self.inline(&function, arguments, site)?;
        }
        Ok(())
    }
}
