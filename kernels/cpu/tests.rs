//! The kernels against plain arithmetic, on inputs that rounding leaves as they are, so that no slip can hide in noise.

use bytemuck::{Zeroable, cast_slice_mut};
use fastrand::Rng;
use half::f16;
use kiln_gguf::Format;

use super::vector::{Element, TILE};
use super::{Bytes, Dots, Floats, LANES, Path};

const COLUMNS: usize = 512;

/// A row of blocks that `fill` draws, each drawn again until its weights are of a sane size.
fn row(format: Format, mut fill: impl FnMut(&mut [u8])) -> Vec<u8> {
    let (mut row, mut weights) = (vec![0; format.bytes_for(COLUMNS)], vec![0.0; format.block_values()]);
    for block in row.chunks_mut(format.block_bytes()) {
        loop {
            fill(block);
            format.decode(block, &mut weights);
            if weights.iter().all(|weight| weight.abs() < 1e9) {
                break;
            }
        }
    }
    row
}

/// Multiplies `rows` by `inputs` in each way that this CPU has.
fn check<const COLUMNS: usize>(format: Format, rows: &[u8], inputs: &[[f32; COLUMNS]]) {
    let mut weights = vec![[0.0; COLUMNS]; rows.len() / format.bytes_for(COLUMNS)];
    format.decode(rows, weights.as_flattened_mut());
    weights.resize(LANES, [0.0; COLUMNS]);
    for kernels in Dots::ALL.iter().filter(|dots| dots.is_available()).map(|dots| dots.kernels(format)) {
        let mut strip = vec![Floats::zeroed(); format.bytes_for(COLUMNS).div_ceil(4)];
        let strip: &mut [Bytes] = &mut cast_slice_mut(&mut strip)[..format.bytes_for(COLUMNS)];
        (kernels.interleave)(rows, strip);
        for product in [kernels.usual].into_iter().chain(kernels.fixed.map(|(_, fixed)| fixed)) {
            // Buffers are reused, so nothing may depend on what they held.
            let mut encoded = vec![u32::MAX; inputs.len() * product.encoded_words(COLUMNS)];
            for (input, encoded) in inputs.iter().zip(encoded.chunks_mut(product.encoded_words(COLUMNS))) {
                product.encode(&bytemuck::pod_collect_to_vec(input), encoded);
            }
            let mut outputs = vec![Floats::splat(f32::NAN); inputs.len()];
            product.multiply(strip, &encoded, &mut Vec::new(), &mut outputs);
            for (input, output) in inputs.iter().zip(outputs) {
                for (weights, &found) in weights.iter().zip(output.lanes()) {
                    let (expected, slack) = expect(weights, input, product.path(inputs.len()));
                    let agrees =
                        if expected.is_nan() { found.is_nan() } else { (f64::from(found) - expected).abs() <= slack };
                    assert!(agrees, "{format}: {found}, not {expected}");
                }
            }
        }
    }
}

/// A dot product, and how far from it a path may land.
fn expect(weights: &[f32], input: &[f32], path: Path) -> (f64, f64) {
    let terms = |a: &[f32], b: &[f32]| Vec::from_iter(a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)));
    let length = |values| terms(values, values).iter().sum::<f64>().sqrt();
    let slack = match path {
        // Rounding moves a span of 256 values by up to 8, on each side, and its length is at least 16,000.
        Path::Fixed => 1e-3 * length(weights) * length(input),
        _ => 1e-5 * terms(weights, input).iter().map(|term| term.abs()).sum::<f64>(),
    };
    (terms(weights, input).iter().sum(), slack)
}

#[test]
fn products_are_exact_for_every_format_and_count_of_inputs() {
    let mut rng = Rng::with_seed(1);
    for &format in Format::ALL {
        for count in 1..=4 * TILE {
            let rows: Vec<_> = (0..rng.usize(1..=LANES)).flat_map(|_| row(format, |block| rng.fill(block))).collect();
            let mut value = |at: usize| if at.is_multiple_of(32) { 127.0 } else { f32::from(rng.i8(-127..)) };
            check(format, &rows, &Vec::<[_; COLUMNS]>::from_iter((0..count).map(|_| std::array::from_fn(&mut value))));
        }
    }
}

#[test]
fn rows_may_end_within_a_span() {
    const COLUMNS: usize = 288;
    let mut rng = Rng::with_seed(4);
    for &format in Format::ALL.iter().filter(|format| COLUMNS.is_multiple_of(format.block_values())) {
        let row = row(format, |block| rng.fill(block));
        let input: [_; COLUMNS] = std::array::from_fn(|at| if at % 32 == 0 { 127.0 } else { rng.i8(-127..).into() });
        check(format, &row[..format.bytes_for(COLUMNS)], &[input; 7]);
    }
}

#[test]
fn spans_with_outliers_are_exact_to_sixteen_bits() {
    let mut rng = Rng::with_seed(3);
    for &format in Format::ALL {
        let rows = row(format, |block| rng.fill(block));
        // Each input has its outliers in another place, or none.
        let mut value = |input: usize, at: usize| match (at / 128 == input % 5, at % 32) {
            (false, 0) => 127.0,
            (false, _) => f32::from(rng.i8(-127..)),
            (true, 0) => 127.0 * 256.0,
            (true, 1) => 127.0,
            (true, _) => f32::from(rng.i8(-3..=3)) * 256.0 + f32::from(rng.i8(-127..)),
        };
        for count in [1, 2, 4 * TILE] {
            check::<COLUMNS>(
                format,
                &rows,
                &Vec::from_iter((0..count).map(|input| std::array::from_fn(|at| value(input, at)))),
            );
        }
    }
}

#[test]
fn the_largest_products_do_not_overflow_and_nan_gets_through() {
    let mut rng = Rng::with_seed(2);
    let mut spoilt = [1.0; COLUMNS];
    spoilt[300] = f32::NAN;
    for &format in Format::ALL {
        // Nearly all bytes are extreme. The rest give the scales a chance of being finite.
        let extreme_row =
            |extreme| row(format, |block| block.fill_with(|| if rng.u8(..16) > 0 { extreme } else { 0x31 }));
        let rows = [0xff, 0x7f, 0x80, 0x00].map(extreme_row).concat();
        let by_halves = std::array::from_fn(|at| if at % 4 < 2 { 127.0 } else { -127.0 });
        check(format, &rows, &[[127.0; COLUMNS], [-127.0; COLUMNS], by_halves, [0.0; COLUMNS], spoilt]);
    }
}

#[test]
fn every_f16_widens_exactly() {
    let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    for halves in halves.as_chunks().0 {
        for (half, found) in halves.iter().zip(f16::widen(halves).lanes()) {
            assert!(found.to_bits() == half.to_f32().to_bits() || (found.is_nan() && half.is_nan()), "{half}: {found}");
        }
    }
}

#[test]
fn the_exponential_is_close_and_ends_in_zero() {
    let exp = |x| Floats::splat(x).exp().lanes()[0];
    for x in (-8700..8700).map(|hundredths| hundredths as f32 / 100.0) {
        assert!((exp(x) / x.exp() - 1.0).abs() < 5e-7, "exp({x}) is {}", exp(x));
    }
    assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    assert!(exp(f32::NAN).is_nan());
}
