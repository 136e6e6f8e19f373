//! Operations with arbitrary fields on arbitrary operands: each is refused, or its kernel stays
//! inside its buffers.

use alloc::{collections::BTreeSet, format, vec::Vec};

use super::*;
use crate::{DType, Engine, Shape, Sizes, testing::*};

/// Small, so that operands often fit each other by chance.
fn size(rng: &mut Rng) -> usize {
    rng.pick(&[0, 1, 1, 1, 1, 2, 2, 3])
}

/// An axis or a count, which is now and then absurd.
fn field(rng: &mut Rng) -> usize {
    if rng.below(20) == 0 {
        rng.pick(&[7, usize::MAX])
    } else {
        size(rng)
    }
}

fn shape(rng: &mut Rng) -> Shape {
    let rank = rng.pick(&[0, 1, 2, 3, 4, 4]);
    Shape::new(Vec::from_iter((0..rank).map(|_| size(rng)))).unwrap()
}

fn extent(rng: &mut Rng) -> Extent {
    match rng.below(3) {
        0 => Extent::Exactly(field(rng).into()),
        1 => Extent::Like(field(rng)),
        _ => Extent::Rest,
    }
}

fn signed(rng: &mut Rng) -> Size {
    Size::from(field(rng)) * rng.pick(&[1, 1, -1])
}

/// Gives an attribute any value that a file could.
fn scramble(attribute: Attribute, rng: &mut Rng) {
    match attribute {
        Attribute::Flag(flag) => *flag = rng.flip(),
        Attribute::Flags(flags) => *flags = [rng.flip(), rng.flip()],
        Attribute::Index(index) => *index = field(rng),
        Attribute::Pair(pair) => {
            *pair = [1, field(rng)].map(|usual| if rng.below(4) > 0 { usual } else { field(rng) })
        }
        Attribute::Indices(indices) => *indices = (0..rng.below(3)).map(|_| field(rng)).collect(),
        Attribute::Number(number) => *number = rng.pick(&[0.0, -1.5, 300.0]),
        Attribute::Seed(seed) => *seed = field(rng) as u64,
        Attribute::DType(dtype) => *dtype = rng.pick(DType::ALL),
        Attribute::Padding(padding) => {
            *padding = rng.pick(&[Padding::Valid, Padding::Same, Padding::Causal])
        }
        Attribute::Distribution(distribution) => {
            *distribution = rng.pick(&[
                Distribution::Normal {
                    mean: 0.0,
                    stddev: 1.0,
                },
                Distribution::Integers { low: 0, high: 0 },
            ]);
        }
        Attribute::Literals(literals) => {
            literals.fill_with(|| {
                (rng.below(4) == 0).then_some(Literal {
                    value: 2.0,
                    integer: true,
                })
            });
        }
        Attribute::Size(size) => *size = signed(rng),
        Attribute::OptionalSize(size) => *size = rng.flip().then(|| signed(rng)),
        Attribute::SizePair(pair) => *pair = [signed(rng), signed(rng)],
        Attribute::Sizes(sizes) => *sizes = Sizes::fixed(shape(rng)),
        Attribute::Extents(extents) => *extents = (0..rng.below(4)).map(|_| extent(rng)).collect(),
    }
}

fn operands(engine: &Engine, rng: &mut Rng) -> Vec<Tensor> {
    let usual = shape(rng);
    let count = rng.pick(&[0, 1, 1, 2, 2, 2, 3, 3, 6, 9]);
    let operand = |index| {
        // Indices come second.
        let dtype = if index == 1 && rng.below(4) == 0 {
            DType::I32
        } else if rng.below(4) == 0 {
            rng.pick(DType::ALL)
        } else {
            DType::F32
        };
        engine
            .full(if rng.flip() { usual } else { shape(rng) }, 1.0, dtype)
            .unwrap()
    };
    (0..count).map(operand).collect()
}

#[test]
fn no_operation_panics_or_strays_whatever_it_is_given() {
    let engine = engine();
    let mut rng = Rng::new(1);
    let mut accepted = BTreeSet::new();
    let blanks = Op::blanks();
    for _ in 0..20_000 {
        let operands = operands(&engine, &mut rng);
        let operands = Vec::from_iter(&operands);
        for mut op in blanks.iter().cloned() {
            let mut visit = |_, attribute: Attribute| {
                scramble(attribute, &mut rng);
                Ok(())
            };
            op.attributes(&mut visit).unwrap();
            let Ok(results) = apply(&engine, op.clone(), &operands) else {
                continue;
            };
            accepted.insert(op.kind());
            // A guarded buffer starts full of NaN, and no operand here has a NaN result.
            let is_written = results.iter().flat_map(values).all(|value| !value.is_nan());
            assert!(is_written, "{op:?} of {operands:?}");
        }
    }
    // These seldom meet operands that fit by chance. The last test here gives them some.
    let demanding = [
        "Attention",
        "AttentionGradient",
        "ConvInputGradient",
        "Recurrent",
        "RecurrentGradient",
    ];
    for kind in blanks.iter().map(Op::kind) {
        assert!(
            accepted.contains(kind) || demanding.contains(&kind),
            "{kind} was never accepted"
        );
    }
}

#[test]
fn no_two_operations_are_stored_under_one_name() {
    let blanks = Op::blanks();
    assert_eq!(
        BTreeSet::from_iter(blanks.iter().map(|op| op.signature().name)).len(),
        blanks.len()
    );
}

#[test]
fn a_gradient_kernel_refuses_any_one_operand_of_another_shape_or_type() -> Result<()> {
    let engine = engine();
    let window = Window::new([2, 2]);
    let images = Shape::new([2, 4, 4, 3])?;
    let states: &[usize] = &[2, 5, 3];
    let gates: &[usize] = &[2, 5, 12];
    let absent: &[usize] = &[0];
    let attention = Attention {
        causal: false,
        scale: 1.0,
        dropout: 0.5,
    };
    let queries: &[usize] = &[2, 5, 4, 3];
    let keys: &[usize] = &[2, 6, 2, 3];
    let mask: &[usize] = &[2, 1, 5, 6];
    let cases: [(Op, &[&[usize]]); 9] = [
        (attention.into(), &[queries, keys, keys, mask, &[2]]),
        (
            AttentionGradient(attention).into(),
            &[
                queries,
                keys,
                keys,
                mask,
                &[2],
                queries,
                &[2, 5, 4],
                &[2, 5, 4],
            ],
        ),
        (
            ScatterAdd {
                axis: 0,
                len: 3.into(),
            }
            .into(),
            &[&[4], &[4]],
        ),
        (
            ConvInputGradient {
                window,
                images: Sizes::fixed(images),
            }
            .into(),
            &[&[2, 3, 3, 5], &[2, 2, 3, 5]],
        ),
        (ConvKernelGradient(window).into(), &[&images, &[2, 3, 3, 5]]),
        (
            Depthwise {
                window,
                images: Sizes::fixed(images),
                makes: DepthwisePart::Kernel,
            }
            .into(),
            &[&images, &[2, 3, 3, 3]],
        ),
        (
            MaxPoolGradient(window).into(),
            &[&images, &[2, 3, 3, 3], &[2, 3, 3, 3]],
        ),
        (
            Recurrent(Cell::Lstm).into(),
            &[gates, &[3, 12], &[2, 3], &[2, 3], absent, absent],
        ),
        (
            RecurrentGradient(Cell::Lstm).into(),
            &[
                states,
                &[3, 12],
                &[2, 3],
                &[2, 3],
                absent,
                states,
                states,
                states,
                gates,
            ],
        ),
    ];
    for (op, shapes) in cases {
        let dtype = |index: usize| match (&op, index) {
            (Op::Attention(_) | Op::AttentionGradient(_), 3) => DType::Bool,
            (Op::Attention(_) | Op::AttentionGradient(_), 4) => DType::I32,
            _ => DType::F32,
        };
        let right = shapes
            .iter()
            .enumerate()
            .map(|(index, shape)| engine.zeros(shape, dtype(index)))
            .collect::<Result<Vec<_>>>()?;
        apply(&engine, op.clone(), &Vec::from_iter(&right))?;
        let is_refused = |index: usize, wrong: Tensor| {
            let mut operands = Vec::from_iter(&right);
            operands[index] = &wrong;
            apply(&engine, op.clone(), &operands).is_err()
        };
        for (index, operand) in right.iter().enumerate() {
            let longer = operand.shape().with(0, operand.shape()[0] + 1)?;
            let case = format!("operand {index} of {op:?}");
            assert!(
                is_refused(index, engine.zeros(longer, dtype(index))?),
                "{case}"
            );
        }
        assert!(is_refused(0, right[0].astype(DType::U8)?), "{op:?}");
    }
    Ok(())
}
