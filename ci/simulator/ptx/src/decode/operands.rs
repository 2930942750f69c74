//! Where an instruction's operands are.

use std::ops::Range;

use anyhow::{Context as _, Result, bail, ensure};

use super::Decoder;
use crate::allocate::Home;
use crate::memory::{Addresses, LOCAL_WINDOW, Route};
use crate::run::{Context, Lanes, Place, Predicate, Registers, Row, Slot, mask_of, per_lane};
use crate::syntax::Operand;

/// `[base + offset]`.
#[derive(Clone, Copy)]
pub struct Address {
    base: Place,
    offset: i64,
    pub route: Route,
}

impl Address {
    #[inline(always)]
    pub fn get(self, registers: &Registers) -> Addresses {
        let bases = registers.get::<u64>(self.base);
        let width = if self.route == Route::Shared { u32::MAX.into() } else { u64::MAX };
        per_lane!(lane => bases[lane].wrapping_add_signed(self.offset) & width)
    }

    /// The rows of the stack, if every active lane means the same whole words of it. Unoptimised code mostly does.
    #[inline(always)]
    pub fn stack_rows(self, context: &Context, bytes: usize) -> Option<Range<usize>> {
        if !matches!(self.route, Route::Generic | Route::Local) {
            return None;
        }
        let (registers, base) = (&context.registers, context.registers.uniform(self.base));
        let (low, high) = (registers.row(self.base.low), registers.row(self.base.high));
        let alike = mask_of(per_lane!(lane => (low[lane] ^ base) | high[lane] == 0));
        let offset = u64::from(base).wrapping_add_signed(self.offset).wrapping_sub(LOCAL_WINDOW) as usize;
        let rows = offset / 4..offset / 4 + bytes / 4;
        let fits = offset.is_multiple_of(bytes) && rows.end <= context.warp.stack.len();
        (fits && registers.mask & !alike == 0).then_some(rows)
    }
}

impl<'a> Decoder<'a> {
    pub(super) fn operand(&self, index: usize) -> Result<&'a Operand<'a>> {
        self.instruction.operands.get(index).context("an operand is missing")
    }

    /// The items of a list, or a lone operand.
    pub(super) fn items(&self, index: usize) -> Result<&'a [Operand<'a>]> {
        Ok(match self.operand(index)? {
            Operand::List(items) => items,
            lone => std::slice::from_ref(lone),
        })
    }

    pub(super) fn literal(&self, index: usize) -> Result<u64> {
        let &Operand::Bits(bits) = self.operand(index)? else { bail!("operand {index} must be a number") };
        Ok(bits)
    }

    pub(super) fn constant(&mut self, bits: u64) -> Place {
        let [low, high] = [bits as u32, (bits >> 32) as u32].map(|word| {
            *self.constants.entry(word).or_insert_with(|| {
                self.program.constants.push(Row([word; 32]));
                Slot::constant(self.program.constants.len() as u32 - 1)
            })
        });
        Place { low, high }
    }

    /// The value of an operand that is known before the launch.
    pub(super) fn known(&self, operand: &Operand) -> Option<u64> {
        match operand {
            Operand::Bits(bits) => Some(*bits),
            Operand::Double(number) if self.instruction.opcode.ends_with("f32") => {
                Some((*number as f32).to_bits().into())
            }
            Operand::Double(number) => Some(number.to_bits()),
            Operand::DynamicShared => Some(self.flat.shared.dynamic_start()),
            Operand::Offset(base, offset) => Some(self.known(base)?.wrapping_add_signed(*offset)),
            Operand::Name("WARP_SZ") => Some(32),
            _ => None,
        }
    }

    pub(super) fn source_of(&mut self, operand: &Operand) -> Result<Place> {
        match (self.known(operand), operand) {
            (Some(bits), _) => Ok(self.constant(bits)),
            (None, Operand::Name(name)) => self.special(name),
            _ => self.target_of(operand),
        }
    }

    pub(super) fn target_of(&self, operand: &Operand) -> Result<Place> {
        match *operand {
            Operand::Name("_") => Ok(Place::SINK),
            Operand::Register(register) if let Home::Rows(place) = self.homes[register] => Ok(place),
            _ => bail!("expected a register but found {operand:?}"),
        }
    }

    pub(super) fn predicate_of(&self, operand: &Operand) -> Result<Predicate> {
        match operand {
            Operand::Bits(0) => Ok(Predicate::FALSE),
            Operand::Bits(_) => Ok(Predicate::TRUE),
            Operand::Not(inner) => Ok(self.predicate_of(inner)?.not()),
            Operand::Register(register) if let Home::Predicate(predicate) = self.homes[*register] => Ok(predicate),
            _ => bail!("expected a predicate but found {operand:?}"),
        }
    }

    pub(super) fn source(&mut self, index: usize) -> Result<Place> {
        self.source_of(self.operand(index)?)
    }

    pub(super) fn target(&self, index: usize) -> Result<Place> {
        self.target_of(&self.items(index)?[0])
    }

    pub(super) fn predicate(&self, index: usize) -> Result<Predicate> {
        self.predicate_of(self.operand(index)?)
    }

    /// The predicate that is written at a position of `a|b`, or the sink.
    pub(super) fn predicate_target(&self, position: usize) -> Result<Predicate> {
        match self.items(0)?.get(position) {
            None | Some(Operand::Name("_")) => Ok(Predicate::SINK),
            Some(register @ Operand::Register(_)) => self.predicate_of(register),
            Some(other) => bail!("cannot write to {other:?}"),
        }
    }

    /// The operands after the first, padded with the sink.
    pub(super) fn sources<const COUNT: usize>(&mut self) -> Result<[Place; COUNT]> {
        let mut places = [Place::SINK; COUNT];
        for (index, place) in (1..self.instruction.operands.len()).zip(&mut places) {
            *place = self.source(index)?;
        }
        Ok(places)
    }

    pub(super) fn source_list(&mut self, index: usize) -> Result<Vec<Place>> {
        self.items(index)?.iter().map(|item| self.source_of(item)).collect()
    }

    pub(super) fn target_list(&self, index: usize) -> Result<Vec<Place>> {
        self.items(index)?.iter().map(|item| self.target_of(item)).collect()
    }

    /// Uses up the next state space among the modifiers.
    pub(super) fn route(&mut self) -> Route {
        let route = self.take(|word| match word {
            "global" | "const" => Some(Route::Global),
            "shared" | "shared::cta" | "shared::cluster" => Some(Route::Shared),
            "local" => Some(Route::Local),
            "param" | "param::entry" | "param::func" => Some(Route::Generic),
            _ => None,
        });
        route.unwrap_or(Route::Generic)
    }

    pub(super) fn address(&mut self, index: usize, route: Route) -> Result<Address> {
        let Operand::Offset(base, offset) = self.operand(index)? else { bail!("operand {index} must be an address") };
        let mut base = self.source_of(base)?;
        if !base.is_wide() {
            base.high = self.constant(0).low;
        }
        Ok(Address { base, offset: *offset, route })
    }

    /// Adds a step that reads a special register into the scratch place.
    fn special(&mut self, name: &str) -> Result<Place> {
        ensure!(matches!(self.instruction.name(), "mov" | "cvt"), "unknown name `{name}`");
        let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
        let axis = "xyz".find(axis).context("unknown axis")?;
        let read: fn(&Context, usize) -> Lanes = match name {
            "%tid" => |context, axis| context.warp.threads[axis],
            "%ntid" => |context, axis| [context.grid.launch.block[axis]; 32],
            "%ctaid" => |context, axis| [context.block.coordinates[axis]; 32],
            "%nctaid" => |context, axis| [context.grid.launch.grid[axis]; 32],
            "%laneid" => |_, _| per_lane!(lane => lane as u32),
            "%warpid" => |context, _| [context.warp.index as u32; 32],
            "%smid" => |context, _| [context.block.serial % context.grid.multiprocessors; 32],
            "%nsmid" => |context, _| [context.grid.multiprocessors; 32],
            "%lanemask_eq" => |_, _| per_lane!(lane => 1 << lane),
            "%lanemask_lt" => |_, _| per_lane!(lane => !(u32::MAX << lane)),
            "%lanemask_le" => |_, _| per_lane!(lane => u32::MAX >> (31 - lane)),
            "%lanemask_ge" => |_, _| per_lane!(lane => u32::MAX << lane),
            "%lanemask_gt" => |_, _| per_lane!(lane => !(u32::MAX >> (31 - lane))),
            "%reserved_smem_offset_0" | "%reserved_smem_offset_1" => |_, _| [0; 32],
            "%dynamic_smem_size" => |context, _| [context.grid.launch.shared_bytes; 32],
            "%clock" | "%clock64" | "%globaltimer" => {
                |context, _| [context.block.steps_looped as u32 + context.step; 32]
            }
            _ => bail!("unknown name `{name}`"),
        };
        self.run(move |context| {
            let values = read(context, axis);
            context.registers.set_row(Place::SCRATCH.low, values);
            Ok(())
        });
        Ok(Place { high: self.constant(0).low, ..Place::SCRATCH })
    }
}
