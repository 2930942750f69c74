//! Loads and stores.

use anyhow::{Result, bail, ensure};

use super::atomic::Ordering;
use super::convert::extender;
use super::operands::Address;
use super::{Action, Decoder};
use crate::fault::Outcome;
use crate::memory::{Addresses, Kind, PARAMETER_WINDOW, Request};
use crate::run::{Context, Lanes, Slot, per_lane};
use crate::simd::specialise;
use crate::syntax::Type;

/// Evaluates `$body` with the constants `$FIELD` and `$BYTES`: the sizes of an element, up to a word, and of them all.
macro_rules! with_sizes {
    ($sizes:expr, $FIELD:ident, $BYTES:ident => $body:expr) => {
        with_sizes!($sizes, $FIELD, $BYTES => $body; 1 1, 1 2, 1 4, 2 2, 2 4, 2 8, 4 4, 4 8, 4 16, 4 32)
    };
    ($sizes:expr, $FIELD:ident, $BYTES:ident => $body:expr; $($field:literal $bytes:literal),*) => {
        match $sizes {
            $(($field, $bytes) => {
                const $FIELD: usize = $field;
                const $BYTES: usize = $bytes;
                $body
            })*
            _ => bail!("unknown vector size"),
        }
    };
}

/// The rows of a vector's elements, a word or less each.
type Fields = [Slot; 8];

impl Decoder<'_> {
    pub(super) fn transfer(&mut self, stores: bool) -> Result<()> {
        let (route, ordering, ty) = (self.route(), self.ordering(), self.ty()?);
        self.cache_hints();
        let count = self.take(|word| word.strip_prefix('v')?.parse().ok()).unwrap_or(1);
        let (address_index, places) = if stores { (0, self.source_list(1)?) } else { (1, self.target_list(0)?) };
        let address = self.address(address_index, route)?;
        let slots: Vec<Slot> = match ty.bits() {
            64 => places.iter().flat_map(|place| [place.low, place.high]).collect(),
            _ => places.iter().map(|place| place.low).collect(),
        };
        ensure!(places.len() == count && slots.len() <= 8, "its operands do not match");
        let fields: Fields = std::array::from_fn(|index| slots.get(index).copied().unwrap_or(Slot::SINK));
        let sizes = (ty.bytes().min(4), ty.bytes() * count);
        if stores {
            with_sizes!(sizes, FIELD, BYTES => self.store::<FIELD, BYTES>(address, fields, ordering));
            return Ok(());
        }
        match self.parameter_offset(sizes.1) {
            Some(offset) => self.load_parameter(offset, slots, ty),
            None => with_sizes!(sizes, FIELD, BYTES => self.load::<FIELD, BYTES>(address, fields, ty, ordering)),
        }
        if ty.bits() < 64 {
            places.into_iter().for_each(|place| self.fill_high(place, ty));
        }
        Ok(())
    }

    pub(super) fn cache_hints(&mut self) {
        self.modifiers.retain(|word| {
            let is_level = word.starts_with("L1::") || word.starts_with("L2::");
            !is_level && !matches!(*word, "nc" | "ca" | "cg" | "cs" | "lu" | "cv" | "wb" | "wt")
        });
    }

    fn load<const FIELD: usize, const BYTES: usize>(
        &mut self,
        address: Address,
        targets: Fields,
        ty: Type,
        ordering: Ordering,
    ) {
        let extend = extender(ty);
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |context, _| {
                if FIELD == 4
                    && let Some(rows) = address.stack_rows(context, BYTES)
                {
                    for (row, &target) in context.warp.stack[rows].iter().zip(&targets) {
                        context.registers.set_row(target, row.0);
                    }
                    return Ok(());
                }
                let mut staged = [[0; BYTES]; 32];
                let request = Request::new(address.route, Kind::Read, context.registers.mask);
                context.transfer(request, ordering, &address.get(&context.registers), &mut staged)?;
                for (index, &target) in targets[..BYTES / FIELD].iter().enumerate() {
                    let words: Lanes = per_lane!(lane => word(&staged[lane][index * FIELD..][..FIELD]));
                    let words = if FIELD < 4 { per_lane!(lane => extend(words[lane] as i32) as u32) } else { words };
                    context.registers.set_row(target, words);
                }
                Ok(())
            },
        )));
    }

    fn store<const FIELD: usize, const BYTES: usize>(&mut self, address: Address, sources: Fields, ordering: Ordering) {
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |context, _| {
                if FIELD == 4
                    && let Some(rows) = address.stack_rows(context, BYTES)
                {
                    for (row, &source) in context.warp.stack[rows].iter_mut().zip(&sources) {
                        row.set(context.registers.row(source), context.registers.mask);
                    }
                    return Ok(());
                }
                let mut staged = [[0; BYTES]; 32];
                for (index, &source) in sources[..BYTES / FIELD].iter().enumerate() {
                    for (staged, word) in staged.iter_mut().zip(context.registers.row(source)) {
                        staged[index * FIELD..][..FIELD].copy_from_slice(&word.to_le_bytes()[..FIELD]);
                    }
                }
                let request = Request::new(address.route, Kind::Write, context.registers.mask);
                context.transfer(request, ordering, &address.get(&context.registers), &mut staged)
            },
        )));
    }

    /// Where a load reads the kernel's parameters, if it is at a fixed and proper place.
    fn parameter_offset(&self, bytes: usize) -> Option<usize> {
        let offset = self.known(self.operand(1).ok()?)?.checked_sub(PARAMETER_WINDOW)?;
        let proper =
            offset.saturating_add(bytes as u64) <= self.flat.parameters.last()?.end && offset % bytes as u64 == 0;
        proper.then_some(offset as usize)
    }

    fn load_parameter(&mut self, offset: usize, targets: Vec<Slot>, ty: Type) {
        let (extend, field) = (extender(ty), ty.bytes().min(4));
        for (offset, target) in (offset..).step_by(field).zip(targets) {
            self.push(Action::Run(specialise(
                #[inline(always)]
                move |Context { registers, grid, .. }, _| {
                    let bytes = &grid.parameters[offset..];
                    let value = bytes.first_chunk().map_or_else(|| word(bytes), |&four| u32::from_le_bytes(four));
                    registers.set_row(target, [extend(value as i32) as u32; 32]);
                    Ok(())
                },
            )));
        }
    }
}

impl Context<'_> {
    #[inline(never)]
    fn transfer<const BYTES: usize>(
        &mut self,
        request: Request,
        ordering: Ordering,
        addresses: &Addresses,
        staged: &mut [[u8; BYTES]; 32],
    ) -> Outcome {
        if !ordering.strong {
            return self.access(request, addresses, staged);
        }
        let _atomicity = self.grid.atomicity.lock().unwrap();
        self.access(Request { strong: true, ..request }, addresses, staged)?;
        self.order(request, ordering, addresses);
        Ok(())
    }
}

/// Up to four little-endian bytes.
#[inline(always)]
pub(super) fn word(bytes: &[u8]) -> u32 {
    let mut word = [0; 4];
    word[..bytes.len()].copy_from_slice(bytes);
    u32::from_le_bytes(word)
}
