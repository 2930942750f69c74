//! The matrix instructions that are too rare to need speed, an element at a time: `wmma`, and `mma` on bytes, on tf32
//! and in Volta's shape.

use anyhow::{Result, bail, ensure};

use super::Decoder;
use super::rounding::{decode_float, encode_float};
use crate::fault::Outcome;
use crate::memory::{Addresses, Kind, Request};
use crate::run::{ALL_LANES, Context, Lanes, Place, Registers, per_lane};
use crate::syntax::Type;

/// A matrix spread over a warp's registers.
struct Fragment {
    places: Vec<Place>,
    ty: Type,
    /// The row and column of each lane's each element.
    layout: Box<dyn Fn(usize, usize) -> (usize, usize) + Send + Sync>,
}

type Matrix = [[f64; 32]; 32];

impl Fragment {
    fn new(
        places: Vec<Place>,
        ty: Type,
        layout: impl Fn(usize, usize) -> (usize, usize) + Send + Sync + 'static,
    ) -> Self {
        Self { places, ty, layout: Box::new(layout) }
    }

    /// The layout of `wmma` is unspecified. Here the elements go by rows, and start again if room is left.
    fn opaque(places: Vec<Place>, ty: Type, rows: usize, columns: usize) -> Self {
        Self::new(places, ty, move |lane, index| ((32 * index + lane) / columns % rows, (32 * index + lane) % columns))
    }

    /// Each element's index, register, and shift within that.
    fn elements(&self) -> impl Iterator<Item = (usize, usize, u32)> {
        let packed = 4 / self.ty.bytes();
        (0..self.places.len() * packed)
            .map(move |index| (index, index / packed, (index % packed) as u32 * self.ty.bits()))
    }

    fn read(&self, registers: &Registers, lanes: impl Fn(usize) -> bool) -> Matrix {
        let mut matrix = [[0.0; 32]; 32];
        for (index, register, shift) in self.elements() {
            for (lane, word) in
                registers.row(self.places[register].low).into_iter().enumerate().filter(|(lane, _)| lanes(*lane))
            {
                let ((row, column), bits) = ((self.layout)(lane, index), u64::from(word >> shift));
                matrix[row][column] = match self.ty {
                    Type::TF32 => decode_float(Type::F32, bits & !0x1fff),
                    ty if ty.is_integer() => ty.integer(bits) as f64,
                    ty => decode_float(ty, bits),
                };
            }
        }
        matrix
    }

    /// Sets each element to the bits that `element` gives for its index.
    fn write(&self, context: &mut Context, mut element: impl FnMut(&mut Context, usize) -> Outcome<Lanes>) -> Outcome {
        let mut rows = vec![[0; 32]; self.places.len()];
        for (index, register, shift) in self.elements() {
            let bits = element(context, index)?;
            rows[register] = per_lane!(lane => rows[register][lane] | bits[lane] << shift);
        }
        self.places.iter().zip(rows).for_each(|(place, row)| context.registers.set_row(place.low, row));
        Ok(())
    }
}

impl Decoder<'_> {
    /// `mma`, in any form but the usual one on halves.
    pub(super) fn multiply_by_element(
        &mut self,
        by_rows: [bool; 2],
        [m, _, k]: [usize; 3],
        types: [Type; 4],
    ) -> Result<()> {
        let [d, a, b, c] = self.matrix_operands()?;
        let [d_type, a_type, b_type, c_type] = types;
        if (m, k, a_type) == (8, 4, Type::F16) {
            // Four products at once, each by a quad in the lower and one in the upper half of the warp.
            let line = |lane: usize, along: usize| lane / 16 * 4 + along;
            let factor = move |lengthwise| {
                move |lane: usize, index| {
                    if lengthwise { (line(lane, lane % 4), index) } else { (line(lane, index), lane % 4) }
                }
            };
            let sums = |ty| {
                move |lane: usize, index: usize| match ty {
                    Type::F16 => (line(lane, lane % 4), index),
                    _ => (line(lane, lane & 1 | index & 2), index & 5 | lane & 2),
                }
            };
            let b = Fragment::new(b, b_type, move |lane, index| swap(factor(!by_rows[1])(lane, index)));
            let [c, d] = [(c, c_type), (d, d_type)].map(|(places, ty)| Fragment::new(places, ty, sums(ty)));
            return self.multiply([d, Fragment::new(a, a_type, factor(by_rows[0])), b, c], k, 4);
        }
        ensure!(by_rows == [true, false] && matches!(a_type.bits(), 8 | 32), "it is not simulated for these types");
        let packed = 4 / a_type.bytes();
        let factor = move |halves: usize| {
            move |lane: usize, index: usize| {
                let register = index / packed;
                (register % halves * 8 + lane / 4, (register / halves * 4 + lane % 4) * packed + index % packed)
            }
        };
        let b = Fragment::new(b, b_type, move |lane, index| swap(factor(1)(lane, index)));
        let sums = |lane: usize, index: usize| (index / 2 * 8 + lane / 4, lane % 4 * 2 + index % 2);
        self.multiply(
            [
                Fragment::new(d, d_type, sums),
                Fragment::new(a, a_type, factor(m / 8)),
                b,
                Fragment::new(c, c_type, sums),
            ],
            k,
            1,
        )
    }

    fn multiply(&mut self, [d, a, b, c]: [Fragment; 4], depth: usize, products: usize) -> Result<()> {
        ensure!(
            depth <= 32 && [&d, &a, &b, &c].iter().all(|fragment| fragment.ty.bits() <= 32),
            "unknown shape or type"
        );
        let saturates = self.flag("satfinite");
        let operation = Box::new(move |context: &mut Context| {
            context.check_whole_warp()?;
            let read =
                |product| [&a, &b, &c].map(|one| one.read(&context.registers, |lane| lane / 4 % products == product));
            let inputs: Vec<_> = (0..products).map(read).collect();
            d.write(context, |_, index| {
                Ok(per_lane!(lane => {
                    let ([a, b, c], (row, column)) = (&inputs[lane / 4 % products], (d.layout)(lane, index));
                    let sum = (0..depth).fold(c[row][column], |sum, inner| sum + a[row][inner] * b[inner][column]);
                    match d.ty {
                        Type::Signed(_) if saturates => sum as i32 as u32,
                        Type::Signed(_) => sum as i64 as u32,
                        ty => encode_float(ty, sum) as u32,
                    }
                }))
            })
        });
        self.meet(None, operation);
        Ok(())
    }

    pub(super) fn warp_matrix(&mut self) -> Result<()> {
        self.needs(70)?;
        self.whole_warp()?;
        let ([m, n, k], verb, by_rows) = (self.shape()?, self.required(&["load", "store", "mma"])?, self.by_rows()?);
        if verb == "mma" {
            self.by_rows()?;
            let ([d, a, b, c], d_type, second) = (self.matrix_operands()?, self.ty()?, self.ty()?);
            // Factors of f16 go without saying.
            let (a_type, b_type, c_type) = self
                .ty()
                .map_or(Ok((Type::F16, Type::F16, second)), |third| anyhow::Ok((second, third, self.ty()?)))?;
            let fragments = [(d, d_type, m, n), (a, a_type, m, k), (b, b_type, k, n), (c, c_type, m, n)];
            return self.multiply(
                fragments.map(|(places, ty, rows, columns)| Fragment::opaque(places, ty, rows, columns)),
                k,
                1,
            );
        }
        let (rows, columns) = match self.required(&["a", "b", "c", "d"])? {
            "a" => (m, k),
            "b" => (k, n),
            _ => (m, n),
        };
        let (route, ty, loads) = (self.route(), self.ty()?, verb == "load");
        let (address, places) =
            (self.address(loads.into(), route)?, if loads { self.target_list(0)? } else { self.source_list(1)? });
        let stride = self.source(2).unwrap_or_else(|_| self.constant(if by_rows { columns } else { rows } as u64));
        let access: fn(&mut Context, Request, &Addresses, Lanes) -> Outcome<Lanes> = match ty.bytes() {
            1 => access_elements::<1>,
            2 => access_elements::<2>,
            4 => access_elements::<4>,
            _ => bail!("it is not simulated for this type"),
        };
        let fragment = Fragment::opaque(places, ty, rows, columns);
        let operation = Box::new(move |context: &mut Context| {
            context.check_whole_warp()?;
            let (base, stride) = (address.get(&context.registers)[0], context.registers.uniform(stride) as usize);
            let addresses = |index| {
                per_lane!(lane => {
                    let position = (fragment.layout)(lane, index);
                    let (outer, inner) = if by_rows { position } else { swap(position) };
                    base.wrapping_add(((outer * stride + inner) * ty.bytes()) as u64)
                })
            };
            if loads {
                let request = Request::new(route, Kind::Read, ALL_LANES);
                fragment.write(context, |context, index| access(context, request, &addresses(index), [0; 32]))?;
            } else {
                for (index, register, shift) in fragment.elements() {
                    let bits = context.registers.row(fragment.places[register].low).map(|word| word >> shift);
                    access(context, Request::new(route, Kind::Write, ALL_LANES), &addresses(index), bits)?;
                }
            }
            context.warp.synchronise();
            Ok(())
        });
        self.meet(None, operation);
        Ok(())
    }
}

fn swap((row, column): (usize, usize)) -> (usize, usize) {
    (column, row)
}

fn access_elements<const BYTES: usize>(
    context: &mut Context,
    request: Request,
    addresses: &Addresses,
    bits: Lanes,
) -> Outcome<Lanes> {
    let mut staged = bits.map(|word| std::array::from_fn(|byte| word.to_le_bytes()[byte]));
    context.access::<BYTES>(request, addresses, &mut staged)?;
    Ok(staged.map(|bytes| super::transfer::word(&bytes)))
}
