//! Each of the engine's operations in ONNX's.

use nnscript_core::{Distribution, Reduction, Result, Size, Sizes};
use nnscript_engine::op::{DepthwisePart, Op, Random, Reduce};
use nnscript_engine::program::Node;

use super::graph::{Graph, Wire, carried_as};
use super::proto::{Attribute, Element};
use super::windows::{self, Sliding};
use super::{attention, elementwise, recurrent, unsupported};

/// The node's first outputs, in any type.
pub(super) fn translate(graph: &mut Graph, node: &Node, inputs: &[Wire]) -> Result<Vec<Wire>> {
    let output = &graph.program.values[node.outputs.start].ty;
    let along = |axis: usize| vec![Attribute::int("axis", axis as i64)];
    let lacking = || {
        unsupported(format!(
            "its operation {} has no counterpart",
            node.op.signature().name
        ))
    };
    let result = match &node.op {
        Op::Elementwise(op) => elementwise::translate(graph, op, node, inputs)?,
        Op::Fill(fill) => {
            let value = graph.scalar(fill.value, carried_as(output.dtype));
            graph.expand(&value, &output.sizes)?
        }
        Op::SizeValue(size) => graph.size_as_number(&size.0)?,
        Op::Random(op) => random(graph, op)?,
        Op::Broadcast(_) => graph.expand(&inputs[0], &output.sizes)?,
        Op::Transpose(order) => graph.transpose(
            &inputs[0],
            &Vec::from_iter(order.0.iter().map(|&axis| axis as i64)),
        ),
        Op::Slice(op) => {
            let stop = op.stop.clone().unwrap_or(i64::MAX.into());
            slice(graph, &inputs[0], op.axis, [op.start.clone(), stop], 1)?
        }
        Op::Flip(axis) => slice(
            graph,
            &inputs[0],
            axis.0,
            [(-1).into(), i64::MIN.into()],
            -1,
        )?,
        Op::Pad(pad) => {
            let x = countable(graph, &inputs[0]);
            let mut widths = vec![Size::from(0); 2 * output.rank()];
            [widths[pad.axis], widths[output.rank() + pad.axis]] = pad.widths.clone();
            let widths = graph.sizes(widths)?;
            let value = graph.scalar(pad.value, x.element);
            graph.op("Pad", &[&x, &widths, &value])
        }
        Op::Concatenate(axis) => graph.with("Concat", &Vec::from_iter(inputs), along(axis.0)),
        Op::Take(take) => {
            let indices = graph.cast(&inputs[1], Element::Int32);
            graph.with("Gather", &[&inputs[0], &indices], along(take.axis))
        }
        Op::ScatterAdd(op) => scatter_add(graph, op.axis, node, inputs)?,
        Op::PutRows(_) => return Err(lacking()),
        Op::RowsAt(count) => {
            let start = graph.cast(&inputs[1], Element::Int64);
            let start = graph.along("Reshape", &start, &[1]);
            let stop = graph.along("Add", &start, &[count.0 as i64]);
            graph.op("Slice", &[&inputs[0], &start, &stop])
        }
        Op::OneHot(classes) => one_hot(graph, &inputs[0], &classes.0)?,
        Op::Reduce(op) => return reduce(graph, op, node, &inputs[0]),
        Op::CumulativeSum(axis) => {
            let x = countable(graph, &inputs[0]);
            let axis = graph.scalar(axis.0 as f64, Element::Int32);
            graph.op("CumSum", &[&x, &axis])
        }
        Op::Sort(_) => {
            let x = countable(graph, &inputs[0]);
            let count = graph.size(&output.sizes.get(output.rank() - 1))?;
            let ascending = vec![Attribute::int("largest", 0)];
            return Ok(graph.several(
                "TopK",
                &[&x, &count],
                ascending,
                &[x.element, Element::Int64],
            ));
        }
        Op::Softmax(op) => graph.op(if op.log { "LogSoftmax" } else { "Softmax" }, &[&inputs[0]]),
        Op::CrossEntropy(op) => {
            let classes = node.inputs[0].sizes.get(output.rank());
            let targets = if op.sparse {
                one_hot(graph, &inputs[1], &classes)?
            } else {
                inputs[1].clone()
            };
            let logarithms = graph.op("LogSoftmax", &[&inputs[0]]);
            let terms = graph.op("Mul", &[&logarithms, &targets]);
            let last = graph.ints(&[-1]);
            let sum = graph.with(
                "ReduceSum",
                &[&terms, &last],
                vec![Attribute::int("keepdims", 0)],
            );
            graph.op("Neg", &[&sum])
        }
        Op::MatMul(op) => {
            let mut factors = inputs.to_vec();
            for index in (0..2).filter(|&index| op.transposed[index]) {
                let rank = node.inputs[index].sizes.rank() as i64;
                let order = Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2]));
                factors[index] = graph.transpose(&inputs[index], &order);
            }
            graph.op("MatMul", &Vec::from_iter(&factors))
        }
        Op::Conv(op) => windows::translate(graph, Sliding::Conv, &op.0, node, inputs)?,
        Op::ConvInputGradient(op) => {
            windows::translate(graph, Sliding::ConvTranspose, &op.window, node, inputs)?
        }
        Op::Depthwise(op) if op.makes == DepthwisePart::Result => {
            windows::translate(graph, Sliding::Depthwise, &op.window, node, inputs)?
        }
        Op::MaxPool(op) => windows::translate(graph, Sliding::MaxPool, &op.0, node, inputs)?,
        Op::Recurrent(op) => return recurrent::translate(graph, op.0, node, inputs),
        Op::Attention(op) => return attention::translate(graph, op, node, inputs),
        // Only training has these, and a reshape is never a node.
        Op::ConvKernelGradient(_)
        | Op::Depthwise(_)
        | Op::MaxPoolGradient(_)
        | Op::RecurrentGradient(_)
        | Op::AttentionGradient(_)
        | Op::AllReduce(_)
        | Op::Subprogram(_)
        | Op::Reshape(_) => return Err(lacking()),
    };
    Ok(vec![result])
}

/// ONNX does no arithmetic on `bool`.
fn countable(graph: &mut Graph, x: &Wire) -> Wire {
    graph.cast(
        x,
        if x.element == Element::Bool {
            Element::Int32
        } else {
            x.element
        },
    )
}

fn slice(
    graph: &mut Graph,
    x: &Wire,
    axis: usize,
    [start, stop]: [Size; 2],
    step: i64,
) -> Result<Wire> {
    let start = graph.size(&start)?;
    let stop = graph.size(&stop)?;
    let axis = graph.ints(&[axis as i64]);
    let step = graph.ints(&[step]);
    Ok(graph.op("Slice", &[x, &start, &stop, &axis, &step]))
}

/// ONNX wants an index for each element, and the indices' axes as one.
fn scatter_add(graph: &mut Graph, axis: usize, node: &Node, inputs: &[Wire]) -> Result<Wire> {
    let output = &graph.program.values[node.outputs.start].ty.sizes;
    let index_sizes = &node.inputs[1].sizes;
    let count = index_sizes.product(0..index_sizes.rank());
    let joined = output.with(axis, &count)?;
    let values = graph.reshape(&inputs[0], &node.inputs[0].sizes, &joined)?;

    let along_axis = Sizes::new(vec![1; output.rank()])?.with(axis, count)?;
    let indices = graph.cast(&inputs[1], Element::Int32);
    let indices = graph.reshape(&indices, index_sizes, &along_axis)?;
    let indices = graph.expand(&indices, &joined)?;

    let zero = graph.scalar(0.0, Element::Float);
    let zeros = graph.expand(&zero, output)?;
    let options = vec![
        Attribute::int("axis", axis as i64),
        Attribute::text("reduction", "add"),
    ];
    Ok(graph.with("ScatterElements", &[&zeros, &indices, &values], options))
}

fn one_hot(graph: &mut Graph, ids: &Wire, classes: &Size) -> Result<Wire> {
    let classes = graph.count_to(classes)?;
    let ids = graph.cast(ids, Element::Int32);
    let column = graph.along("Unsqueeze", &ids, &[-1]);
    let matches = graph.typed("Equal", &[&column, &classes], Vec::new(), Element::Bool);
    Ok(graph.cast(&matches, Element::Float))
}

fn reduce(graph: &mut Graph, op: &Reduce, node: &Node, x: &Wire) -> Result<Vec<Wire>> {
    let x = if matches!(op.reduction, Reduction::Mean | Reduction::Variance) {
        graph.cast(x, Element::Float)
    } else {
        countable(graph, x)
    };
    let axes = graph.ints(&Vec::from_iter(op.axes.clone().map(|axis| axis as i64)));
    let over = |graph: &mut Graph, name, x: &Wire, keepdims: bool| {
        if op.axes.is_empty() {
            return x.clone();
        }
        graph.with(
            name,
            &[x, &axes],
            vec![Attribute::int("keepdims", keepdims.into())],
        )
    };
    Ok(match op.reduction {
        Reduction::Sum => vec![over(graph, "ReduceSum", &x, op.keepdims)],
        Reduction::Mean => vec![over(graph, "ReduceMean", &x, op.keepdims)],
        Reduction::Min => vec![over(graph, "ReduceMin", &x, op.keepdims)],
        Reduction::Max => vec![over(graph, "ReduceMax", &x, op.keepdims)],
        Reduction::Variance => {
            let mean = over(graph, "ReduceMean", &x, true);
            let distance = graph.op("Sub", &[&x, &mean]);
            let squares = graph.op("Mul", &[&distance, &distance]);
            let mean = if op.keepdims {
                mean
            } else {
                over(graph, "ReduceMean", &x, false)
            };
            vec![over(graph, "ReduceMean", &squares, op.keepdims), mean]
        }
        Reduction::ArgMin | Reduction::ArgMax => {
            // ONNX looks along one axis, so several are joined first.
            let from = &node.inputs[0].sizes;
            let joined = graph.reshape(
                &x,
                from,
                &from.splice(op.axes.clone(), [from.product(op.axes.clone())])?,
            )?;
            let name = if op.reduction == Reduction::ArgMin {
                "ArgMin"
            } else {
                "ArgMax"
            };
            let options = vec![
                Attribute::int("axis", op.axes.start as i64),
                Attribute::int("keepdims", 0),
            ];
            let places = graph.typed(name, &[&joined], options, Element::Int64);
            let to = &graph.program.values[node.outputs.start].ty.sizes;
            vec![graph.reshape(&places, &from.without(op.axes.clone())?, to)?]
        }
        other => {
            return Err(unsupported(format!(
                "its reduction {other:?} has no counterpart"
            )));
        }
    })
}

/// The runtime draws its own numbers, from the same distribution.
fn random(graph: &mut Graph, op: &Random) -> Result<Wire> {
    let (name, parameters) = match op.distribution {
        Distribution::Uniform { low, high } => {
            ("RandomUniformLike", [("low", low), ("high", high)])
        }
        Distribution::Integers { low, high } => (
            "RandomUniformLike",
            [("low", low.into()), ("high", high.into())],
        ),
        Distribution::Normal { mean, stddev } => {
            ("RandomNormalLike", [("mean", mean), ("scale", stddev)])
        }
        other => {
            return Err(unsupported(format!(
                "ONNX has no distribution like {other:?}"
            )));
        }
    };
    let zero = graph.scalar(0.0, Element::Float);
    let like = graph.expand(&zero, &op.sizes)?;
    let numbers = graph.with(
        name,
        &[&like],
        parameters
            .map(|(name, value)| Attribute::float(name, value))
            .into(),
    );
    Ok(
        if matches!(op.distribution, Distribution::Integers { .. }) {
            graph.op("Floor", &[&numbers])
        } else {
            numbers
        },
    )
}
