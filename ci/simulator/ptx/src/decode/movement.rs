//! Moves between registers, and between address spaces.

use anyhow::{Result, bail};

use super::{Action, Decoder};
use crate::memory::{Route, SHARED_WINDOW};
use crate::run::{Context, Place, Slot, mask_of, per_lane};
use crate::simd::specialise;
use crate::syntax::Type;

impl Decoder<'_> {
    pub(super) fn move_(&mut self) -> Result<()> {
        let ty = self.ty()?;
        if ty == Type::Predicate {
            return self.predicate_logic(|a, _| a);
        }
        let (targets, sources) = (self.target_list(0)?, self.source_list(1)?);
        let words = |place: Place| [place.low, place.high];
        match (ty.bits(), &targets[..], &sources[..]) {
            (64, &[target], &[source]) => self.copy_rows(words(target), words(source)),
            (64, &[target], &[low, high]) => self.copy_rows(words(target), [low.low, high.low]),
            (64, &[low, high], &[source]) => self.copy_rows([low.low, high.low], words(source)),
            (_, &[target], &[source]) => self.copy_rows([target.low], [source.low]),
            (bits, &[target], parts) if parts.len() > 1 => {
                let width = bits / parts.len() as u32;
                for (word, parts) in words(target).into_iter().zip(parts.chunks(32 / width as usize)) {
                    let mut packed = parts[0];
                    for (shift, &part) in (1..).map(|index| index * width).zip(&parts[1..]) {
                        let join = move |low: u32, high: u32, ()| low & !(u32::MAX << shift) | high << shift;
                        self.map(Place::narrow(word), [packed, part, Place::SINK], join);
                        packed = Place::narrow(word);
                    }
                }
            }
            (bits, parts, &[source]) => {
                for (shift, &part) in (0..).map(|index| index * bits / parts.len() as u32).zip(parts) {
                    let word = Place::narrow(words(source)[shift as usize / 32]);
                    self.map(part, [word; 3], move |word: u32, (), ()| word >> (shift % 32));
                }
            }
            _ => bail!("its operands do not match"),
        }
        Ok(())
    }

    pub(super) fn copy_rows<const COUNT: usize>(&mut self, targets: [Slot; COUNT], sources: [Slot; COUNT]) {
        self.push(Action::Run(specialise(
            #[inline(always)]
            move |Context { registers, .. }, _| {
                for index in 0..COUNT {
                    registers.set_row(targets[index], registers.row(sources[index]));
                }
                Ok(())
            },
        )));
    }

    pub(super) fn address_space(&mut self, name: &str) -> Result<()> {
        let (narrows, is_parameter) = (self.flag("to"), self.instruction.opcode.contains(".param"));
        let (route, mut source) = (self.route(), self.source(1)?);
        if name == "isspacep" {
            let (target, route) = (self.predicate_target(0)?, if is_parameter { Route::Parameter } else { route });
            self.run(move |Context { registers, .. }| {
                let addresses = registers.get(source);
                registers.set_predicate(target, mask_of(per_lane!(lane => Route::of(addresses[lane]) == route)));
                Ok(())
            });
            return Ok(());
        }
        self.required(&["u64"])?;
        if route == Route::Shared {
            source.high = self.constant(if narrows { 0 } else { SHARED_WINDOW }).high;
        }
        let target = self.target(0)?;
        self.copy_rows([target.low, target.high], [source.low, source.high]);
        Ok(())
    }
}
