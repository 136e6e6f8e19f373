//! Each of the engine's operations in ONNX's.

use nnscript_core::{DType, Result};

use super::graph::{Graph, Wire, carried_as};
use super::program::{Node, Size, list, number};
use super::proto::{Attribute, Element};
use super::{depends_on_size, recurrent, unsupported, windows};

/// The elementwise functions that ONNX has as they are. The others are in `elementwise`.
const SAME: [(&str, &str); 24] = [
    ("neg", "Neg"),
    ("abs", "Abs"),
    ("sign", "Sign"),
    ("sqrt", "Sqrt"),
    ("exp", "Exp"),
    ("log", "Log"),
    ("sin", "Sin"),
    ("cos", "Cos"),
    ("erf", "Erf"),
    ("floor", "Floor"),
    ("round", "Round"),
    ("relu", "Relu"),
    ("elu", "Elu"),
    ("selu", "Selu"),
    ("sigmoid", "Sigmoid"),
    ("tanh", "Tanh"),
    ("softplus", "Softplus"),
    ("add", "Add"),
    ("sub", "Sub"),
    ("mul", "Mul"),
    ("div", "Div"),
    ("pow", "Pow"),
    ("maximum", "Max"),
    ("minimum", "Min"),
];

const COMPARISONS: [(&str, &str); 6] = [
    ("equal", "Equal"),
    ("not_equal", "Equal"),
    ("less", "Less"),
    ("less_equal", "LessOrEqual"),
    ("greater", "Greater"),
    ("greater_equal", "GreaterOrEqual"),
];

fn lookup(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(ours, _)| *ours == name).map(|&(_, theirs)| theirs)
}

fn lacking(node: &Node) -> nnscript_core::Error {
    unsupported(format!("its operation {} has no counterpart", node.op()))
}

/// The node's first outputs, in any type.
pub(super) fn translate(graph: &mut Graph, node: &Node, inputs: Vec<Wire>) -> Result<Vec<Wire>> {
    let output = &graph.program.values[node.outputs[0]];
    let value = || Ok::<_, nnscript_core::Error>(number(node.option("value")?).unwrap_or_default());
    let axis = || node.int("axis").map(|axis| vec![Attribute::int("axis", axis)]);
    let result = match (node.op(), &inputs[..]) {
        _ if node.option("operand_type")?.is_string() => elementwise(graph, node, &inputs)?,
        ("fill", _) => {
            let value = graph.scalar(value()?, carried_as(output.dtype));
            graph.expand(&value, &output.shape)?
        }
        ("random", _) => random(graph, node, &output.shape)?,
        ("broadcast_to", [x]) => graph.expand(x, &output.shape)?,
        ("transpose", [x]) => graph.transpose(x, &node.ints("order")?),
        ("slice", [x]) => {
            let axis = node.int("axis")?;
            let length = &node.inputs[0].shape[axis as usize];
            let [start, stop] =
                [node.size("start", 0), node.size("stop", i64::MAX)].map(|it| bound(&it, length));
            slice(graph, x, axis, [start?, stop?, 1])
        }
        ("flip", [x]) => slice(graph, x, node.int("axis")?, [-1, i64::MIN, -1]),
        ("pad", [x]) => {
            let (x, rank, axis) = (countable(graph, x), output.shape.len(), node.int("axis")? as usize);
            let mut widths = vec![0; 2 * rank];
            (widths[axis], widths[rank + axis]) = (node.ints("widths")?[0], node.ints("widths")?[1]);
            let (widths, value) = (graph.ints(&widths), graph.scalar(value()?, x.element));
            graph.op("Pad", &[&x, &widths, &value])
        }
        ("concatenate", _) => graph.with("Concat", &Vec::from_iter(&inputs), axis()?),
        ("take" | "lookup", [x, indices]) => {
            let indices = graph.cast(indices, Element::Int32);
            graph.with("Gather", &[x, &indices], axis()?)
        }
        ("rows_at", [x, start]) => {
            let (start, count) = (graph.cast(start, Element::Int64), graph.ints(&[node.int("count")?]));
            let start = graph.along("Reshape", &start, &[1]);
            let stop = graph.op("Add", &[&start, &count]);
            graph.op("Slice", &[x, &start, &stop])
        }
        ("one_hot", [ids]) => one_hot(graph, ids, node.int("count")?),
        ("sum" | "mean" | "moments" | "min" | "max" | "argmin" | "argmax", [x]) => {
            return reduce(graph, node, x);
        }
        ("cumsum", [x]) => {
            let (x, axis) = (countable(graph, x), graph.scalar(node.int("axis")? as f64, Element::Int32));
            graph.op("CumSum", &[&x, &axis])
        }
        ("sort", [x]) => {
            let (x, count) =
                (countable(graph, x), graph.shape(&output.shape[output.shape.len() - 1..], false)?);
            return Ok(graph.several(
                "TopK",
                &[&x, &count],
                vec![Attribute::int("largest", 0)],
                &[x.element, Element::Int64],
            ));
        }
        ("softmax", [x]) => graph.op("Softmax", &[x]),
        ("log_softmax", [x]) => graph.op("LogSoftmax", &[x]),
        (op @ ("cross_entropy" | "sparse_cross_entropy"), [logits, targets]) => {
            let classes =
                node.inputs[0].shape.last().and_then(Size::fixed).ok_or_else(|| depends_on_size(op))?;
            let targets =
                if op == "cross_entropy" { targets.clone() } else { one_hot(graph, targets, classes) };
            let logarithms = graph.op("LogSoftmax", &[logits]);
            let (terms, last) = (graph.op("Mul", &[&logarithms, &targets]), graph.ints(&[-1]));
            let sum = graph.with("ReduceSum", &[&terms, &last], vec![Attribute::int("keepdims", 0)]);
            graph.op("Neg", &[&sum])
        }
        ("matmul", [_, _]) => {
            let mut factors = inputs.clone();
            for (index, _) in
                list(node.option("transposed")?).iter().enumerate().filter(|(_, flag)| **flag == true)
            {
                let rank = node.inputs[index].shape.len() as i64;
                factors[index] = graph
                    .transpose(&inputs[index], &Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2])));
            }
            graph.op("MatMul", &Vec::from_iter(&factors))
        }
        ("conv2d" | "depthwise_conv2d" | "conv2d_transpose" | "max_pool2d", _) => {
            windows::translate(graph, node, &inputs)?
        }
        ("simple_rnn" | "gru" | "lstm", _) => return recurrent::translate(graph, node, &inputs),
        _ => return Err(lacking(node)),
    };
    Ok(vec![result])
}

/// ONNX does no arithmetic on `bool`.
fn countable(graph: &mut Graph, x: &Wire) -> Wire {
    graph.cast(x, if x.element == Element::Bool { Element::Int32 } else { x.element })
}

fn elementwise(graph: &mut Graph, node: &Node, inputs: &[Wire]) -> Result<Wire> {
    let (op, result) = (node.op(), graph.program.values[node.outputs[0]].dtype);
    let operand_type: DType = node.option("operand_type")?.as_str().unwrap_or_default().parse()?;
    let element = if operand_type.is_float() || result.is_float() { Element::Float } else { Element::Int32 };
    match (op, inputs) {
        ("astype" | "stop_gradient", [x]) => return Ok(x.clone()),
        ("floor" | "round", [x]) if element != Element::Float => return Ok(x.clone()),
        ("minimum", [a, b]) if operand_type == DType::Bool => return Ok(graph.op("And", &[a, b])),
        ("maximum", [a, b]) if operand_type == DType::Bool => return Ok(graph.op("Or", &[a, b])),
        _ => {}
    }
    let (mut inputs, mut operands) = (inputs.iter(), Vec::new());
    for (place, literal) in list(node.option("numbers")?).iter().enumerate() {
        let element = if (op, place) == ("where", 0) { Element::Bool } else { element };
        operands.push(match number(literal) {
            Some(value) => graph.scalar(value, element),
            None => graph.cast(inputs.next().ok_or_else(|| lacking(node))?, element),
        });
    }
    let operands = Vec::from_iter(&operands);
    Ok(match (op, lookup(&SAME, op), lookup(&COMPARISONS, op)) {
        ("square", ..) => graph.op("Mul", &[operands[0]; 2]),
        ("where", ..) => graph.typed("Where", &operands, Vec::new(), element),
        (_, Some(function), _) => graph.op(function, &operands),
        (_, _, Some(comparison)) => {
            let holds = graph.typed(comparison, &operands, Vec::new(), Element::Bool);
            if op == "not_equal" { graph.op("Not", &[&holds]) } else { holds }
        }
        _ => return Err(lacking(node)),
    })
}

/// A bound of a slice, counted from the end if it keeps its distance from there.
fn bound(bound: &Size, length: &Size) -> Result<i64> {
    let from_end = || {
        bound
            .with(length, |bound, length| bound - length)
            .fixed()
            .map(|it| if it < 0 { it } else { i64::MAX })
    };
    bound.fixed().or_else(from_end).ok_or_else(|| depends_on_size("one of its slices"))
}

fn slice(graph: &mut Graph, x: &Wire, axis: i64, [start, stop, step]: [i64; 3]) -> Wire {
    let [start, stop, axis, step] = [start, stop, axis, step].map(|number| graph.ints(&[number]));
    graph.op("Slice", &[x, &start, &stop, &axis, &step])
}

fn one_hot(graph: &mut Graph, ids: &Wire, classes: i64) -> Wire {
    let [first, end, step] = [0, classes, 1].map(|number| graph.scalar(number as f64, Element::Int32));
    let (classes, ids) = (graph.op("Range", &[&first, &end, &step]), graph.cast(ids, Element::Int32));
    let column = graph.along("Unsqueeze", &ids, &[-1]);
    let matches = graph.typed("Equal", &[&column, &classes], Vec::new(), Element::Bool);
    graph.cast(&matches, Element::Float)
}

fn reduce(graph: &mut Graph, node: &Node, x: &Wire) -> Result<Vec<Wire>> {
    let (range, keepdims) = (node.ints("axes")?, i64::from(*node.option("keepdims")? == true));
    let x = if matches!(node.op(), "mean" | "moments") {
        graph.cast(x, Element::Float)
    } else {
        countable(graph, x)
    };
    let axes = graph.ints(&Vec::from_iter(range[0]..range[1]));
    let over = |graph: &mut Graph, op, x: &Wire, keepdims| match range[0] < range[1] {
        true => graph.with(op, &[x, &axes], vec![Attribute::int("keepdims", keepdims)]),
        false => x.clone(),
    };
    Ok(match node.op() {
        "sum" => vec![over(graph, "ReduceSum", &x, keepdims)],
        "mean" => vec![over(graph, "ReduceMean", &x, keepdims)],
        "min" => vec![over(graph, "ReduceMin", &x, keepdims)],
        "max" => vec![over(graph, "ReduceMax", &x, keepdims)],
        "moments" => {
            let mean = over(graph, "ReduceMean", &x, 1);
            let distance = graph.op("Sub", &[&x, &mean]);
            let squares = graph.op("Mul", &[&distance, &distance]);
            let mean = if keepdims == 1 { mean } else { over(graph, "ReduceMean", &x, 0) };
            vec![over(graph, "ReduceMean", &squares, keepdims), mean]
        }
        op => {
            // ONNX looks along one axis, so several are joined first.
            let (from, to) = (&node.inputs[0].shape, &graph.program.values[node.outputs[0]].shape);
            let (start, end) = (range[0] as usize, range[1] as usize);
            let one = Size(vec![1; graph.program.values[0].shape[0].0.len()]);
            let joined = from[start..end].iter().fold(one, |count, size| count.with(size, |a, b| a * b));
            let x = graph.reshape(&x, from, &[&from[..start], &[joined], &from[end..]].concat())?;
            let options = vec![Attribute::int("axis", range[0]), Attribute::int("keepdims", 0)];
            let places =
                graph.typed(if op == "argmin" { "ArgMin" } else { "ArgMax" }, &[&x], options, Element::Int64);
            vec![graph.reshape(&places, &[&from[..start], &from[end..]].concat(), to)?]
        }
    })
}

/// The runtime draws its own numbers, from the same distribution.
fn random(graph: &mut Graph, node: &Node, shape: &[Size]) -> Result<Wire> {
    let distribution = node.option("random")?.as_str().unwrap_or_default();
    let (op, names) = match distribution {
        "uniform" | "integers" => ("RandomUniformLike", ["low", "high"]),
        "normal" => ("RandomNormalLike", ["mean", "scale"]),
        _ => return Err(unsupported(format!("ONNX has no {distribution} distribution"))),
    };
    let parameters = list(node.option("parameters")?).iter().filter_map(number);
    let options =
        names.into_iter().zip(parameters).map(|(name, value)| Attribute::float(name, value)).collect();
    let zero = graph.scalar(0.0, Element::Float);
    let like = graph.expand(&zero, shape)?;
    let numbers = graph.with(op, &[&like], options);
    Ok(if distribution == "integers" { graph.op("Floor", &[&numbers]) } else { numbers })
}
