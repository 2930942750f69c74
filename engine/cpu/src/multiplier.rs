//! Matrices times many inputs, on all threads: one stage encodes the inputs, and one multiplies a strip a task.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use kiln_gguf::Format;
use kiln_model::plan::{Matrix, Mlp};

use crate::coverage::Coverage;
use crate::kernels::{Floats, LANES, Product, Words, elementwise, prefetch_next};
use crate::weights::{Loaded, Weights, strip_count};
use crate::{Threads, first_of};

/// Consecutive inputs that go through the same matrix of a stack.
#[derive(Clone, Debug)]
pub struct Route {
    pub matrix: usize,
    pub inputs: Range<usize>,
}

impl Route {
    /// For a matrix that is no stack.
    pub fn direct(inputs: usize) -> [Self; 1] {
        [Self { matrix: 0, inputs: 0..inputs }]
    }

    /// As many inputs for each matrix of a stack in turn.
    pub fn each(stack: &Matrix, inputs: usize) -> Vec<Self> {
        (0..stack.stack()).map(|matrix| Self { matrix, inputs: matrix * inputs..(matrix + 1) * inputs }).collect()
    }
}

/// Writes the input of the given index, as whole vectors.
pub type Input<'a> = &'a (dyn Fn(usize, &mut [Floats]) + Sync);

/// A matrix's outputs, in the order in which tasks make them: by route, then by strip, then by input.
#[derive(Default)]
pub struct Outputs {
    vectors: Vec<Floats>,
    strips: usize,
    /// For each input, its first vector and the distance to its next.
    places: Vec<(usize, usize)>,
}

impl Outputs {
    /// The output for one input, with zeros after its end.
    pub fn row(&self, input: usize) -> impl Iterator<Item = Floats> {
        let (first, stride) = self.places[input];
        // Threads take inputs in order, so the next one's vectors are asked for now.
        let vectors = self.vectors[first..].iter().step_by(stride).take(self.strips);
        vectors.inspect(|&vector| prefetch_next(vector)).copied()
    }

    pub fn copy_row(&self, input: usize, row: &mut [Floats]) {
        row.iter_mut().zip(self.row(input)).for_each(|(vector, output)| *vector = output);
    }

    pub fn value(&self, input: usize, index: usize) -> f32 {
        let (first, stride) = self.places[input];
        self.vectors[first + index / LANES * stride].lanes()[index % LANES]
    }

    /// Fills `values` with a part of one input's output, from value `start` on.
    pub fn copy_part(&self, input: usize, mut start: usize, mut values: &mut [f32]) {
        let (first, stride) = self.places[input];
        while !values.is_empty() {
            let lanes = &self.vectors[first + start / LANES * stride].lanes()[start % LANES..];
            let piece = values.split_off_mut(..lanes.len().min(values.len())).expect("no longer than the rest");
            piece.copy_from_slice(&lanes[..piece.len()]);
            start += piece.len();
        }
    }

    /// Makes room, and hands it out as one task for each strip of each route.
    fn tasks<'a>(&'a mut self, matrix: &Matrix, routes: &'a [Route]) -> impl Iterator<Item = Task<'a>> + use<'a> {
        let strips = strip_count(matrix);
        self.strips = strips;
        self.places.clear();
        // An odd distance, lest the vectors of one output compete for one set of the cache.
        let (stride, mut length) = (|route: &Route| route.inputs.len() | 1, 0);
        for route in routes {
            self.places.extend((0..route.inputs.len()).map(|offset| (length + offset, stride(route))));
            length += stride(route) * strips;
        }
        let mut rest = first_of(&mut self.vectors, length);
        routes.iter().flat_map(move |route| {
            let outputs = rest.split_off_mut(..stride(route) * strips).expect("there is room for every route");
            let outputs = outputs.chunks_mut(stride(route)).map(|outputs| &mut outputs[..route.inputs.len()]);
            outputs.enumerate().map(move |(strip, outputs)| Task { route, strip, outputs })
        })
    }
}

struct Task<'a> {
    route: &'a Route,
    strip: usize,
    outputs: &'a mut [Floats],
}

/// A matrix, and the inputs in its format's encoding.
struct Operands<'a> {
    weights: Loaded<'a>,
    product: &'static dyn Product,
    inputs: &'a [u32],
}

impl Operands<'_> {
    fn multiply(&self, route: &Route, strip: usize, panel: &mut Vec<Words>, outputs: &mut [Floats]) {
        let matrix = self.weights.matrix;
        let words = self.product.encoded_words(matrix.columns());
        let inputs = &self.inputs[route.inputs.start * words..route.inputs.end * words];
        self.product.multiply(self.weights.strip(route.matrix, strip), inputs, panel, outputs);
        if let Some(bias) = &matrix.bias {
            let bias = &bias[route.matrix * matrix.rows()..][..matrix.rows()];
            for output in outputs.as_chunks_mut::<1>().0 {
                let lanes: &mut [f32] = cast_slice_mut(output);
                lanes.iter_mut().zip(&bias[strip * LANES..]).for_each(|(value, bias)| *value += bias);
            }
        }
    }
}

pub struct Multiplier {
    pub threads: Threads,
    weights: Weights,
    /// The latest inputs that were encoded for each format.
    encodings: HashMap<Format, Vec<u32>>,
    pub coverage: Coverage,
}

impl Multiplier {
    pub fn new(threads: Threads, weights: Weights) -> Self {
        Self { coverage: Coverage::new(weights.dots), threads, weights, encodings: HashMap::new() }
    }

    /// Multiplies the same inputs by each of `matrices`. The routes cover the inputs in order, and none is empty.
    pub fn multiply<const N: usize>(
        &mut self,
        matrices: [&Matrix; N],
        routes: &[Route],
        input: Input,
        outputs: [&mut Outputs; N],
    ) {
        let (operands, threads) = self.prepare(matrices, routes, input);
        let tasks = operands.iter().zip(outputs).flat_map(|(operands, outputs)| {
            outputs.tasks(operands.weights.matrix, routes).map(move |task| (operands, task))
        });
        threads.for_each(tasks, |(operands, task), scratch| {
            operands.multiply(task.route, task.strip, &mut scratch.panel, task.outputs);
        });
    }

    /// As [`Multiplier::multiply`], for all of a network but its down matrix.
    pub fn multiply_gated(&mut self, mlp: &Mlp, routes: &[Route], input: Input, outputs: &mut Outputs) {
        let ([gate, up], threads) = self.prepare([&mlp.gate, &mlp.up], routes, input);
        threads.for_each(outputs.tasks(gate.weights.matrix, routes), |task, scratch| {
            let ups = first_of(&mut scratch.vectors, task.outputs.len());
            gate.multiply(task.route, task.strip, &mut scratch.panel, task.outputs);
            up.multiply(task.route, task.strip, &mut scratch.panel, ups);
            elementwise::activate(mlp.activation, task.outputs, ups);
        });
    }

    /// Encodes the inputs once for each format among `matrices`.
    fn prepare<'a, const N: usize>(
        &'a mut self,
        matrices: [&'a Matrix; N],
        routes: &[Route],
        input: Input,
    ) -> ([Operands<'a>; N], &'a mut Threads) {
        let count = routes.last().map_or(0, |route| route.inputs.end);
        let dots = self.weights.dots;
        let product = |matrix: &Matrix| dots.kernels(matrix.format()).product(count / routes.len());
        for (index, matrix) in matrices.iter().enumerate() {
            if matrices[..index].iter().all(|earlier| earlier.format() != matrix.format()) {
                self.encode(matrix, product(matrix), count, input);
                self.coverage.record(matrix.format(), product(matrix), routes);
            }
        }
        let operands = |matrix| Operands {
            weights: self.weights.get(matrix),
            product: product(matrix),
            inputs: &self.encodings[&matrix.format()],
        };
        (matrices.map(operands), &mut self.threads)
    }

    fn encode(&mut self, matrix: &Matrix, product: &dyn Product, count: usize, input: Input) {
        let columns = matrix.columns();
        let encoding = self.encodings.entry(matrix.format()).or_default();
        let words = product.encoded_words(columns);
        let rows = first_of(encoding, count * words).chunks_mut(words).enumerate();
        self.threads.for_each(rows, |(index, encoded), scratch| {
            let row = first_of(&mut scratch.vectors, columns.div_ceil(LANES));
            input(*index, row);
            cast_slice_mut(row)[columns..].fill(0f32);
            product.encode(row, encoded);
        });
    }
}
