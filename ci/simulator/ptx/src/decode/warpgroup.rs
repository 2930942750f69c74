//! `wgmma`, Hopper's asynchronous matrix product. Each warp of the group computes its own 16 rows.
//!
//! The sums are computed at once, but until the wait it is a race to use them or to change the factors.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use super::Decoder;
use super::matrix::{factor_tile, set_sum_tile, sum_tile};
use crate::allocate::each_register;
use crate::fault::{FaultKind, Outcome};
use crate::flatten::Flat;
use crate::memory::{InFlight, Kind, Request, Route};
use crate::run::{ALL_LANES, Context, Lanes, per_lane};
use crate::simd::{specialise, transpose};
use crate::syntax::{Operand, Type};

/// For each register, the wgmma instructions that have it among their sums, and among their sums or factors.
#[derive(Default)]
pub struct Holders {
    of_sums: HashMap<usize, Vec<usize>>,
    of_any: HashMap<usize, Vec<usize>>,
}

impl Holders {
    pub fn new(flat: &Flat) -> Self {
        let mut holders = Self::default();
        for instruction in flat.instructions.iter().filter(|instruction| instruction.opcode.starts_with("wgmma.mma")) {
            let hold = |map: &mut HashMap<_, Vec<_>>, list| {
                each_register(list, &mut |register| map.entry(register).or_default().push(instruction.origin.offset));
            };
            let lists = instruction.operands.iter().filter(|operand| matches!(operand, Operand::List(_)));
            lists.clone().take(1).for_each(|sums| hold(&mut holders.of_sums, sums));
            lists.for_each(|list| hold(&mut holders.of_any, list));
        }
        holders
    }
}

impl Decoder<'_> {
    /// Adds a check before an instruction that computes with a wgmma's sums, or overwrites those or its factors.
    ///
    /// The low cicc levels copy and spill sums straight after the wgmma. There ptxas inserts a wait, and so does this.
    pub(super) fn guard_held_registers(&mut self) {
        let (instruction, name) = (self.instruction, self.instruction.name());
        if self.holders.of_any.is_empty() || name == "wgmma" {
            return;
        }
        let is_spill = name == "st" && !instruction.opcode.contains("global") && !instruction.opcode.contains("shared");
        let (mut rivals, mut awaited): (Vec<usize>, Vec<usize>) = Default::default();
        for (position, operand) in instruction.operands.iter().enumerate() {
            let (holders, found) = match operand {
                Operand::Register(_) | Operand::List(_) if position == 0 => (&self.holders.of_any, &mut rivals),
                _ if is_spill || name == "mov" => (&self.holders.of_sums, &mut awaited),
                _ => (&self.holders.of_sums, &mut rivals),
            };
            each_register(operand, &mut |register| found.extend(holders.get(&register).into_iter().flatten()));
        }
        if rivals.is_empty() && awaited.is_empty() {
            return;
        }
        self.run(move |context| {
            if context.unfinished_product(&awaited).is_some() {
                context.warp.products.push_back(Vec::new());
                context.finish_products(0)?;
            }
            context.unfinished_product(&rivals).map_or(Ok(()), |step| {
                let mut fault = context.fault(FaultKind::Race, 0, "race on a register");
                let rival = context.grid.launch.kernel.describe(step);
                fault.message += &format!("; until wgmma.wait_group it belongs to the wgmma at {rival}");
                Err(fault)
            })
        });
    }

    pub(super) fn warpgroup(&mut self) -> Result<()> {
        self.needs_hopper()?;
        self.whole_warp()?;
        match self.required(&["fence", "commit_group", "wait_group", "mma_async"])? {
            "fence" => self.meet(None, Box::new(|_| Ok(()))),
            "commit_group" => self.meet(
                None,
                Box::new(|context| {
                    context.warp.products.push_back(Vec::new());
                    Ok(())
                }),
            ),
            "wait_group" => {
                let newest = self.literal(0)? as usize;
                self.meet(None, Box::new(move |context| context.finish_products(newest)));
            }
            _ => self.warpgroup_product()?,
        }
        Ok(())
    }

    fn warpgroup_product(&mut self) -> Result<()> {
        let (shape, types) = (self.shape()?, [self.ty()?, self.ty()?, self.ty()?]);
        let ([64, columns, 16], [Type::F32, Type::F16 | Type::BF16, factor_type]) = (shape, types) else {
            bail!("it is simulated for halves summed in f32")
        };
        let (sums, a, b, accumulates) =
            (self.target_list(0)?, self.source_list(1)?, self.source(2)?, self.predicate(3)?);
        ensure!(sums.len() == columns / 2 && matches!(a.len(), 1 | 4), "its operands do not match");
        let bfloat = factor_type.is_bfloat();
        let negates = if self.literal(4)? == self.literal(5)? { 0 } else { 0x8000_8000 };
        let a_turned = a.len() == 1 && self.literal(6)? != 0;
        let b_turned = self.literal(self.instruction.operands.len() - 1)? != 0;
        let operation = specialise(
            #[inline(always)]
            move |context, simd| {
                context.check_whole_warp()?;
                let (mut reads, mut left) = (Vec::with_capacity(columns / 16 + 2), [[0.0; 64]; 4]);
                let fragments = if let [descriptor] = a[..] {
                    let descriptor = Descriptor(context.registers.get::<u64>(descriptor)[0]);
                    let [upper, deeper_upper, lower, deeper_lower] =
                        context.read_cores(descriptor, a_turned, 2 * (context.warp.index % 4), 2, &mut reads)?;
                    [upper, lower, deeper_upper, deeper_lower].map(|core| if a_turned { transpose(core) } else { core })
                } else {
                    [0, 1, 2, 3].map(|index| context.registers.row(a[index].low))
                };
                for index in 0..4 {
                    left[index] = factor_tile(simd, per_lane!(lane => fragments[index][lane] ^ negates), bfloat);
                }
                let descriptor = Descriptor(context.registers.get::<u64>(b)[0]);
                let accumulates = context.registers.test(accumulates) != 0;
                for (pair, sums) in sums.chunks(8).enumerate() {
                    let cores = context.read_cores(descriptor, b_turned, 2 * pair, sums.len() / 4, &mut reads)?;
                    for (sums, cores) in sums.chunks(4).zip(cores.chunks(2)) {
                        let mut right = [[0.0; 64]; 2];
                        for step in 0..2 {
                            right[step] =
                                factor_tile(simd, if b_turned { cores[step] } else { transpose(cores[step]) }, bfloat);
                        }
                        for half in 0..2 {
                            let mut tile =
                                if accumulates { sum_tile(&context.registers, &sums[2 * half..]) } else { [0.0; 64] };
                            simd.multiply_add(&mut tile, &left[half], &right[0]);
                            simd.multiply_add(&mut tile, &left[2 + half], &right[1]);
                            set_sum_tile(&mut context.registers, &sums[2 * half..], tile);
                        }
                    }
                }
                context.warp.products.back_mut().expect("a group is open").extend(reads);
                Ok(())
            },
        );
        self.meet(None, operation);
        Ok(())
    }
}

/// How a matrix lies in shared memory, as cores of 8 rows of 16 bytes.
#[derive(Clone, Copy)]
struct Descriptor(u64);

impl Descriptor {
    /// The address of a row of the core that is `outer` along M or N, and `deep` along K.
    fn address(self, turned: bool, outer: u64, deep: u64, row: u64) -> u64 {
        let [start, leading, stride] = [0, 16, 32].map(|shift| (self.0 >> shift & 0x3fff) << 4);
        // How many cores lie side by side, their 16-byte pieces swizzled.
        let abreast = [1, 8, 4, 2][(self.0 >> 62) as usize];
        let core = match (abreast, turned) {
            (1, _) => outer * stride + deep * leading,
            (_, false) => outer * stride + deep * 16,
            (_, true) => outer / abreast * leading + outer % abreast * 16 + deep * stride,
        };
        let plain = start + core + row * 16 * abreast;
        plain ^ ((plain >> 7).wrapping_sub(self.0 >> 49 & 7) & (abreast - 1)) << 4
    }
}

impl Context<'_> {
    /// Reads both cores along K for each of `count` places from `first` along M or N.
    #[inline(always)]
    fn read_cores(
        &mut self,
        descriptor: Descriptor,
        turned: bool,
        first: usize,
        count: usize,
        reads: &mut Vec<InFlight>,
    ) -> Outcome<[Lanes; 4]> {
        let address = |lane: u64| descriptor.address(turned, first as u64 + lane / 16, lane / 8 % 2, lane % 8);
        let addresses = per_lane!(lane => address(lane as u64));
        let (mask, mut cores) = (ALL_LANES >> (32 - 16 * count), [[0; 32]; 4]);
        self.access::<16>(
            Request::new(Route::Shared, Kind::ProxyRead, mask),
            &addresses,
            bytemuck::cast_mut(&mut cores),
        )?;
        reads.push(InFlight { addresses: per_lane!(lane => addresses[lane] as u32), mask, bytes: 16, step: self.step });
        Ok(cores)
    }

    /// The step of a wgmma in flight that is at one of these offsets in the text.
    fn unfinished_product(&self, offsets: &[usize]) -> Option<u32> {
        let origins = &self.grid.launch.kernel.program.origins;
        let mut steps = self.warp.products.iter().flatten().map(|read| read.step);
        steps.find(|&step| offsets.contains(&origins[step as usize].offset))
    }

    fn finish_products(&mut self, newest: usize) -> Outcome {
        while self.warp.products.len() > newest + 1 {
            for read in self.warp.products.pop_front().into_iter().flatten() {
                self.finish(&read, Kind::Copy, None)?;
            }
        }
        self.warp.synchronise();
        Ok(())
    }
}
