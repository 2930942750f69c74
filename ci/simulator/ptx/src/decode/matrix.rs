//! Tensor-core instructions of one warp.
//!
//! A register of halves is an 8 x 8 matrix by rows, and so is a pair of registers of floats once interleaved. The
//! second operand of a product is held transposed.

use anyhow::{Context as _, Result, ensure};
use bytemuck::cast;

use super::Decoder;
use crate::fault::Outcome;
use crate::memory::{Kind, Request};
use crate::run::{ALL_LANES, Context, Lanes, Place, Registers};
use crate::simd::{Simd, Tile, specialise, transpose, widen_bfloat};
use crate::syntax::Type;

impl Decoder<'_> {
    pub(super) fn whole_warp(&mut self) -> Result<()> {
        self.required(&["sync"])?;
        self.required(&["aligned"])?;
        Ok(())
    }

    /// The sizes in a modifier such as `m16n8k16`.
    pub(super) fn shape(&mut self) -> Result<[usize; 3]> {
        let shape = self.take(|word| {
            let (m, rest) = word.strip_prefix('m')?.split_once('n')?;
            let (n, k) = rest.split_once('k')?;
            Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
        });
        shape.context("unknown shape")
    }

    pub(super) fn move_matrix(&mut self, name: &str) -> Result<()> {
        self.needs(if name == "stmatrix" { 90 } else { 75 })?;
        self.whole_warp()?;
        self.required(&["m8n8"])?;
        self.required(&["b16"])?;
        let turns = self.flag("trans");
        let orient = move |matrix: Lanes| if turns { transpose(matrix) } else { matrix };
        if name == "movmatrix" {
            let (target, source) = (self.target(0)?, self.source(1)?);
            let operation = Box::new(move |Context { registers, .. }: &mut Context| {
                registers.set_row(target.low, orient(registers.row(source.low)));
                Ok(())
            });
            self.meet(None, operation);
            return Ok(());
        }
        self.required(&["x1", "x2", "x4"])?;
        self.route();
        let (kind, index, places) = if name == "ldmatrix" {
            (Kind::Read, 1, self.target_list(0)?)
        } else {
            (Kind::Write, 0, self.source_list(1)?)
        };
        ensure!(places.len() <= 4, "its operands do not match");
        let address = self.address(index, crate::memory::Route::Shared)?;
        // Eight lanes give the addresses of each matrix's rows.
        let request = Request::new(address.route, kind, ALL_LANES >> (32 - 8 * places.len()));
        let operation = specialise(
            #[inline(always)]
            move |context, _| {
                context.check_whole_warp()?;
                let mut matrices = [[0; 32]; 4];
                if kind == Kind::Write {
                    places
                        .iter()
                        .zip(&mut matrices)
                        .for_each(|(place, matrix)| *matrix = orient(context.registers.row(place.low)));
                }
                context.access::<16>(request, &address.get(&context.registers), bytemuck::cast_mut(&mut matrices))?;
                if kind == Kind::Read {
                    for (place, matrix) in places.iter().zip(matrices) {
                        context.registers.set_row(place.low, orient(matrix));
                    }
                }
                context.warp.synchronise();
                Ok(())
            },
        );
        self.meet(None, operation);
        Ok(())
    }

    /// Whether the next matrix is laid out by rows.
    pub(super) fn by_rows(&mut self) -> Result<bool> {
        Ok(self.required(&["row", "col"])? == "row")
    }

    /// The registers of `d = a * b + c`.
    pub(super) fn matrix_operands(&mut self) -> Result<[Vec<Place>; 4]> {
        Ok([self.target_list(0)?, self.source_list(1)?, self.source_list(2)?, self.source_list(3)?])
    }

    pub(super) fn multiply_matrix(&mut self) -> Result<()> {
        self.whole_warp()?;
        let (by_rows, shape @ [m, _, k]) = ([self.by_rows()?, self.by_rows()?], self.shape()?);
        let types @ [sum_type, a_type, _, addend_type] = [self.ty()?, self.ty()?, self.ty()?, self.ty()?];
        self.needs(match (m, k, a_type) {
            (8, 4, Type::F16) => 70,
            (16, 8, Type::F16) | (8, 16, _) => 75,
            _ => 80,
        })?;
        if m != 16 || !a_type.is_half() {
            return self.multiply_by_element(by_rows, shape, types);
        }
        let ([d, a, b, c], bfloat, half_sums) = (self.matrix_operands()?, a_type.is_bfloat(), sum_type == Type::F16);
        let sums = if half_sums { 2 } else { 4 };
        let fits = [d.len(), a.len(), b.len(), c.len()] == [sums, k / 4, k / 8, sums];
        ensure!(fits && by_rows == [true, false] && sum_type == addend_type, "its operands do not match");
        let operation = specialise(
            #[inline(always)]
            move |context, simd| {
                context.check_whole_warp()?;
                let registers = &mut context.registers;
                let mut sums = [[0.0; 64]; 2];
                for half in 0..2 {
                    sums[half] = if half_sums {
                        simd.widen(registers.row(c[half].low))
                    } else {
                        sum_tile(registers, &c[2 * half..])
                    };
                }
                for (step, right) in b.iter().enumerate() {
                    let right = factor_tile(simd, transpose(registers.row(right.low)), bfloat);
                    for half in 0..2 {
                        let left = factor_tile(simd, registers.row(a[2 * step + half].low), bfloat);
                        simd.multiply_add(&mut sums[half], &left, &right);
                    }
                }
                for half in 0..2 {
                    if half_sums {
                        registers.set_row(d[half].low, simd.narrow(sums[half]));
                    } else {
                        set_sum_tile(registers, &d[2 * half..], sums[half]);
                    }
                }
                Ok(())
            },
        );
        self.meet(None, operation);
        Ok(())
    }
}

impl Context<'_> {
    #[inline(always)]
    pub(super) fn check_whole_warp(&self) -> Outcome {
        if self.registers.mask == ALL_LANES {
            Ok(())
        } else {
            Err(self.misuse("a matrix instruction needs all 32 lanes"))
        }
    }
}

#[inline(always)]
pub(super) fn factor_tile(simd: Simd, pairs: Lanes, bfloat: bool) -> Tile {
    if bfloat { widen_bfloat(pairs) } else { simd.widen(pairs) }
}

/// The tile in the first two of `places`.
#[inline(always)]
pub(super) fn sum_tile(registers: &Registers, places: &[Place]) -> Tile {
    cast(registers.get::<u64>(Place { low: places[0].low, high: places[1].low }))
}

#[inline(always)]
pub(super) fn set_sum_tile(registers: &mut Registers, places: &[Place], tile: Tile) {
    registers.set::<u64>(Place { low: places[0].low, high: places[1].low }, cast(tile));
}
