//! Fusions with lengths on both sides of a strip, a block and the cache, with few inputs and with
//! the most.

use alloc::{vec, vec::Vec};

use super::{
    Program, STRIP_VECTORS,
    compile::{MAX_BLOCK, MIN_PREFETCHED_LEN},
};
use crate::{
    Engine, Tensor,
    backend::{Fusion, Load, Store, Term, Work},
    cpu::{
        Isa,
        tests::sweep::{matmul::*, *},
    },
    dtype::DType,
    error::Result,
    op::{Binary, Function},
    shape::{Shape, Spec},
    testing::*,
};

/// Each input takes a load and a subtraction, and the first only a load.
const MAX_INPUTS: usize = Fusion::MAX_TERMS / 2;

/// The first input minus each of the others in turn. The last few differences are the outputs.
#[derive(Debug)]
struct Case {
    shape: [usize; 3],
    /// Each has the size of `shape`, or one, on each axis.
    inputs: Vec<Spec>,
    outputs: Vec<DType>,
}

impl Case {
    fn new(rng: &mut Rng, shape: [usize; 3], inputs: usize) -> Self {
        let whole = Spec::new(shape, DType::F32).unwrap();
        let mut broadcast = || {
            let own = shape.map(|size| if rng.below(3) == 0 { 1 } else { size });
            Spec::new(own, float_type(rng)).unwrap()
        };
        let inputs: Vec<Spec> = [whole]
            .into_iter()
            .chain((1..inputs).map(|_| broadcast()))
            .collect();
        let outputs = (1..inputs.len())
            .take(Fusion::MAX_OUTPUTS)
            .map(|_| float_type(rng))
            .collect();
        Self {
            shape,
            inputs,
            outputs,
        }
    }

    /// The input after which the first output is stored.
    fn first_stored(&self) -> usize {
        self.inputs.len() - self.outputs.len()
    }

    fn fusion(&self) -> Fusion {
        let shape = Shape::new(self.shape).unwrap();
        let mut fusion = Fusion {
            len: shape.size(),
            ..Fusion::default()
        };
        let mut term = fusion.load(Load::new(self.inputs[0], shape));
        for (index, &spec) in self.inputs.iter().enumerate().skip(1) {
            let input = fusion.load(Load::new(spec, shape));
            term = fusion.push(Term::Apply(Function::Binary(Binary::Sub), [term, input, 0]));
            if let Some(output) = index.checked_sub(self.first_stored()) {
                fusion.outputs.push(Store {
                    term,
                    dtype: self.outputs[output],
                    overwrites: None,
                });
            }
        }
        fusion
    }

    fn check(&self, engine: &Engine, rng: &mut Rng) -> Result<Vec<Tensor>> {
        let inputs = self
            .inputs
            .iter()
            .map(|&spec| operand(engine, rng, spec))
            .collect::<Result<Vec<_>>>()?;
        let specs: Vec<Spec> = self
            .outputs
            .iter()
            .map(|&dtype| self.inputs[0].with_dtype(dtype))
            .collect();
        let results = engine.run(
            &Work::Elementwise(self.fusion()),
            &Vec::from_iter(&inputs),
            &specs,
        )?;

        let [_, rows, columns] = self.shape;
        let mut differences = inputs[0].to_vec::<f32>()?;
        for (index, input) in inputs.iter().enumerate().skip(1) {
            let shape = input.shape();
            let operand = values(input);
            for (line, differences) in differences.chunks_mut(columns).enumerate() {
                let start = position(&shape, &[line / rows, line % rows, 0]);
                for (difference, &value) in differences
                    .iter_mut()
                    .zip(operand[start..][..shape[2]].iter().cycle())
                {
                    *difference -= value as f32;
                }
            }
            if let Some(output) = index.checked_sub(self.first_stored()) {
                let dtype = self.outputs[output];
                let expected: Vec<f64> = differences
                    .iter()
                    .map(|&value| dtype.round(value.into()))
                    .collect();
                assert_within(&values(&results[output]), &expected, 0.0, "an output");
            }
        }
        Ok(results)
    }
}

fn cases(isa: Isa, rng: &mut Rng) -> Vec<Case> {
    let strip = STRIP_VECTORS * isa.lanes();
    let mut cases = Vec::new();
    // Rows that divide a strip or a block, so that a gathered row is reused, and rows that just do
    // not.
    for len in [4, strip, MAX_BLOCK] {
        for columns in around(len) {
            for inputs in [2, 5, MAX_INPUTS] {
                cases.push(Case::new(rng, [1, 1, columns], inputs));
                cases.push(Case::new(
                    rng,
                    [2, 2 * MAX_BLOCK / columns + 1, columns],
                    inputs,
                ));
            }
        }
    }
    cases.push(Case::new(rng, [3, 7, 3 * MAX_BLOCK + strip + 1], 8));
    cases.push(Case::new(
        rng,
        [3, MIN_PREFETCHED_LEN / (3 * 37) + 1, 37],
        3,
    ));
    cases
}

#[test]
fn fusions_are_right_across_strips_blocks_and_threads() {
    sweep(cases, Case::check);
}

#[test]
fn the_cases_take_every_size_of_block() {
    assert_covers(cases, |case, machine, branches| {
        let program = Program::new(machine.isa, &case.fusion());
        branches.note("the largest block", program.block == MAX_BLOCK);
        branches.note(
            "less than a strip",
            program.len < STRIP_VECTORS * machine.isa.lanes(),
        );
        branches.note("several blocks", program.len > program.block);
        branches.note("prefetching", !program.prefetched.is_empty());
        branches.note(
            "several workers",
            machine.workers(program.cycles(program.len)) > 1,
        );
    });
}

#[test]
fn integer_fusions_are_right_across_threads() {
    let shapes = |_, _: &mut Rng| vec![[1001, 37], [3, 10_001]];
    sweep(shapes, |&[rows, columns], engine, _| {
        let row_starts =
            engine.tensor_from_fn([rows, 1], DType::I32, |row| (row * columns) as f64)?;
        let offsets = engine.tensor_from_fn([columns], DType::I32, |column| column as f64)?;
        let positions = row_starts.add(offsets)?;
        assert!(
            positions
                .to_vec::<i32>()?
                .into_iter()
                .eq(0..(rows * columns) as i32)
        );
        Ok(vec![positions])
    });
}
