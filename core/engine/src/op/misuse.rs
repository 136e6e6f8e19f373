//! Operations with arbitrary fields on arbitrary operands: each is refused, or its kernel stays inside its buffers.

use alloc::{collections::BTreeSet, format, vec::Vec};

use super::*;
use crate::{Distribution, Engine, Shape, testing::*};

const DTYPES: [DType; 6] = [DType::F32, DType::F16, DType::BF16, DType::I32, DType::U8, DType::Bool];

/// Small, so that operands often fit each other by chance.
fn size(rng: &mut Rng) -> usize {
    rng.pick(&[0, 1, 1, 1, 1, 2, 2, 3])
}

/// An axis or a count, which is now and then absurd.
fn field(rng: &mut Rng) -> usize {
    if rng.below(20) == 0 { rng.pick(&[7, usize::MAX]) } else { size(rng) }
}

fn shape(rng: &mut Rng) -> Shape {
    let rank = rng.pick(&[0, 1, 2, 3, 4, 4]);
    Shape::new(Vec::from_iter((0..rank).map(|_| size(rng)))).unwrap()
}

fn sizes(rng: &mut Rng) -> Vec<Size> {
    let one = |rng: &mut Rng| {
        let choices = [Size::Exactly(field(rng)), Size::Like(field(rng)), Size::Rest];
        rng.pick(&choices)
    };
    (0..rng.below(4)).map(|_| one(rng)).collect()
}

fn window(rng: &mut Rng) -> Window {
    let padding = rng.pick(&[Padding::Valid, Padding::Same, Padding::Causal]);
    Window::new([field(rng), 1]).strides([1, field(rng)]).padding(padding)
}

fn elementwise(rng: &mut Rng) -> Elementwise {
    let functions = [
        Function::Unary(Unary::Neg),
        Function::Binary(Binary::Pow),
        Function::Select,
        Function::Cast(rng.pick(&DTYPES)),
    ];
    let literals = [(); 3].map(|()| rng.flip().then_some(Literal { value: 2.0, integer: true }));
    Elementwise { function: rng.pick(&functions), literals }
}

fn one_of_each(rng: &mut Rng) -> [Op; Op::COUNT] {
    let cell = rng.pick(&[Cell::Simple, Cell::Gru, Cell::Lstm]);
    let reduction = rng.pick(&[Reduction::Sum, Reduction::Variance, Reduction::ArgMax]);
    let distribution = Distribution::Normal { mean: 0.0, stddev: 1.0 };
    [
        elementwise(rng).into(),
        Broadcast(sizes(rng)).into(),
        Fill { spec: Spec { shape: Shape::new([field(rng)]).unwrap(), dtype: DType::U8 }, value: 1.0 }.into(),
        Reshape(sizes(rng)).into(),
        Transpose((0..rng.below(3)).map(|_| field(rng)).collect()).into(),
        Slice { axis: field(rng), start: field(rng) as isize, stop: field(rng) as isize }.into(),
        Flip(field(rng)).into(),
        Pad { axis: field(rng), before: field(rng), after: field(rng), value: 0.0 }.into(),
        Concatenate(field(rng)).into(),
        Take { axis: field(rng), from_end: rng.flip() }.into(),
        ScatterAdd { axis: field(rng), len: field(rng) }.into(),
        RowsAt(field(rng)).into(),
        OneHot(field(rng)).into(),
        Reduce { reduction, axes: field(rng)..field(rng), keepdims: rng.flip() }.into(),
        CumulativeSum(field(rng)).into(),
        Sort.into(),
        Softmax { log: rng.flip() }.into(),
        CrossEntropy { sparse: rng.flip() }.into(),
        MatMul { transposed: [rng.flip(), rng.flip()] }.into(),
        Conv(window(rng)).into(),
        ConvInputGradient { window: window(rng), images: shape(rng) }.into(),
        ConvKernelGradient(window(rng)).into(),
        Depthwise { window: window(rng), images: shape(rng), makes: field(rng) }.into(),
        MaxPool(window(rng)).into(),
        MaxPoolGradient(window(rng)).into(),
        Recurrent(cell).into(),
        RecurrentGradient(cell).into(),
        Random { distribution, shape: shape(rng), seed: 1, first: 0 }.into(),
    ]
}

fn operands(engine: &Engine, rng: &mut Rng) -> Vec<Tensor> {
    let usual = shape(rng);
    let count = rng.pick(&[0, 1, 1, 2, 2, 2, 3, 6, 9]);
    let operand = |_| {
        let dtype = if rng.below(4) == 0 { rng.pick(&DTYPES) } else { DType::F32 };
        engine.zeros(if rng.flip() { usual } else { shape(rng) }, dtype).unwrap()
    };
    (0..count).map(operand).collect()
}

#[test]
fn no_operation_panics_or_strays_whatever_it_is_given() {
    let engine = engine();
    let mut rng = Rng::new(1);
    let mut accepted = BTreeSet::new();
    for _ in 0..20_000 {
        let operands = operands(&engine, &mut rng);
        let operands = Vec::from_iter(&operands);
        for op in one_of_each(&mut rng) {
            let Ok(results) = engine.apply_all(op.clone(), &operands) else { continue };
            accepted.insert(op.name());
            // A guarded buffer starts full of NaN, and no finite operand here has a NaN result.
            let is_written = results.iter().flat_map(values).all(|value| !value.is_nan());
            assert!(is_written, "{op:?} of {operands:?}");
        }
    }
    assert!(accepted.len() >= Op::COUNT - 4, "only {accepted:?} were ever accepted");
}

#[test]
fn a_gradient_kernel_refuses_any_one_operand_of_another_shape_or_type() -> Result<()> {
    let engine = engine();
    let window = Window::new([2, 2]);
    let images = Shape::new([2, 4, 4, 3])?;
    let states: &[usize] = &[2, 5, 3];
    let gates: &[usize] = &[2, 5, 12];
    let absent: &[usize] = &[0];
    let cases: [(Op, &[&[usize]]); 7] = [
        (ScatterAdd { axis: 0, len: 3 }.into(), &[&[4], &[4]]),
        (ConvInputGradient { window, images }.into(), &[&[2, 3, 3, 5], &[2, 2, 3, 5]]),
        (ConvKernelGradient(window).into(), &[&images, &[2, 3, 3, 5]]),
        (Depthwise { window, images, makes: 1 }.into(), &[&images, &[2, 3, 3, 3]]),
        (MaxPoolGradient(window).into(), &[&images, &[2, 3, 3, 3], &[2, 3, 3, 3]]),
        (Recurrent(Cell::Lstm).into(), &[gates, &[3, 12], &[2, 3], &[2, 3], absent, absent]),
        (
            RecurrentGradient(Cell::Lstm).into(),
            &[states, &[3, 12], &[2, 3], &[2, 3], absent, states, states, states, gates],
        ),
    ];
    for (op, shapes) in cases {
        let right = shapes.iter().map(|shape| engine.zeros(shape, DType::F32)).collect::<Result<Vec<_>>>()?;
        engine.apply_all(op.clone(), &Vec::from_iter(&right))?;
        let is_refused = |index: usize, wrong: Tensor| {
            let mut operands = Vec::from_iter(&right);
            operands[index] = &wrong;
            engine.apply_all(op.clone(), &operands).is_err()
        };
        for (index, operand) in right.iter().enumerate() {
            let longer = operand.shape().with(0, operand.shape()[0] + 1)?;
            let case = format!("operand {index} of {op:?}");
            assert!(is_refused(index, engine.zeros(longer, DType::F32)?), "{case}");
        }
        assert!(is_refused(0, right[0].astype(DType::U8)?), "{op:?}");
    }
    Ok(())
}
