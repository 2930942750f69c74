//! Tensor-core instructions of one warp.
//!
//! A register of halves is an 8 x 8 matrix by rows, and so is a pair of registers of floats once interleaved. The
//! second operand of a product is held transposed.

use anyhow::{Context as _, Result, bail, ensure};
use bytemuck::cast;

use super::Decoder;
use crate::fault::Outcome;
use crate::memory::{Kind, Request};
use crate::run::{ALL_LANES, Context, Lanes, Place, Registers, per_lane};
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

    pub(super) fn multiply_matrix(&mut self) -> Result<()> {
        self.whole_warp()?;
        self.required(&["row"])?;
        self.required(&["col"])?;
        let [m, _, k] = self.shape()?;
        let types @ [sum_type, a_type, _, addend_type] = [self.ty()?, self.ty()?, self.ty()?, self.ty()?];
        let (d, a, b, c) = (self.target_list(0)?, self.source_list(1)?, self.source_list(2)?, self.source_list(3)?);
        ensure!(
            sum_type == addend_type && d.len() == c.len() && a.len() == b.len() * m / 8,
            "its operands do not match"
        );
        self.needs(if k * a_type.bytes() > 16 || m == 16 && a_type != Type::F16 { 80 } else { 75 })?;
        if !a_type.is_half() {
            return self.multiply_by_element(types, [d, a, b, c]);
        }
        let (bfloat, half_sums) = (a_type.is_bfloat(), sum_type == Type::F16);
        ensure!(m == 16 && d.len() == if half_sums { 2 } else { 4 }, "unknown shape");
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

    /// Products of bytes and of tf32, for which doubles are exact enough.
    fn multiply_by_element(&mut self, types: [Type; 4], [d, a, b, c]: [Vec<Place>; 4]) -> Result<()> {
        let [sum_type, a_type, b_type, _] = types;
        let saturates = self.flag("satfinite");
        let dot: fn([Type; 2], u32, u32) -> f64 = match (sum_type, a_type.bits()) {
            (Type::Signed(32), 8) => |[a_type, b_type], a, b| {
                let product = |shift: u32| a_type.integer((a >> shift).into()) * b_type.integer((b >> shift).into());
                [0, 8, 16, 24].map(product).iter().sum::<i128>() as f64
            },
            (Type::F32, 32) => {
                |_, a, b| f64::from(f32::from_bits(a & !0x1fff)) * f64::from(f32::from_bits(b & !0x1fff))
            }
            _ => bail!("it is not simulated for these types"),
        };
        let halves = a.len() / b.len();
        ensure!(d.len() == 2 * halves, "unknown shape");
        let operation = Box::new(move |context: &mut Context| {
            context.check_whole_warp()?;
            let rows =
                |places: &[Place]| places.iter().map(|place| context.registers.row(place.low)).collect::<Vec<_>>();
            let (a, b, c) = (rows(&a), rows(&b), rows(&c));
            for (index, target) in d.iter().enumerate() {
                let results = per_lane!(lane => {
                    let (row, column) = (lane / 4, lane % 4 * 2 + index % 2);
                    let terms = (0..4 * b.len()).map(|k| {
                        dot([a_type, b_type], a[k / 4 * halves + index / 2][4 * row + k % 4], b[k / 4][4 * column + k % 4])
                    });
                    match (sum_type, terms.sum::<f64>(), c[index][lane]) {
                        (Type::F32, sum, addend) => ((sum + f64::from(f32::from_bits(addend))) as f32).to_bits(),
                        (_, sum, addend) if saturates => (addend as i32).saturating_add(sum as i32) as u32,
                        (_, sum, addend) => addend.wrapping_add_signed(sum as i32),
                    }
                });
                context.registers.set_row(target.low, results);
            }
            Ok(())
        });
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
