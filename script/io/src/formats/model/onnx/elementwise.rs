//! The elementwise functions in ONNX's operations.

use nnscript_core::{DType, Result};
use nnscript_engine::op::{Binary, Elementwise, Function, Unary};
use nnscript_engine::program::Node;

use super::graph::{Graph, Wire};
use super::proto::Element;
use super::unsupported;

/// The functions that ONNX has as they are, by the engine's names.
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
    table
        .iter()
        .find(|(ours, _)| *ours == name)
        .map(|&(_, theirs)| theirs)
}

/// `x` within the range of `dtype`, with zero for NaN. ONNX's cast wraps around, or is undefined.
fn saturated(graph: &mut Graph, x: &Wire, dtype: DType) -> Wire {
    let (least, most) = match (x.element, dtype) {
        (Element::Float | Element::Int32, DType::U8) => (0.0, u8::MAX.into()),
        // The largest float32 that is below 2^31.
        (Element::Float, DType::I32) => (i32::MIN.into(), (i32::MAX as f32).next_down().into()),
        _ => return x.clone(),
    };
    let [least, most, zero] = [least, most, 0.0].map(|value| graph.scalar(value, x.element));
    let mut within = graph.op("Clip", &[x, &least, &most]);
    if x.element == Element::Float {
        let is_nan = graph.typed("IsNaN", &[x], Vec::new(), Element::Bool);
        within = graph.typed(
            "Where",
            &[&is_nan, &zero, &within],
            Vec::new(),
            Element::Float,
        );
    }
    if dtype == DType::U8 {
        return within;
    }
    let whole = graph.cast(&within, Element::Int32);
    let is_above = graph.typed("Greater", &[x, &most], Vec::new(), Element::Bool);
    let largest = graph.scalar(i32::MAX.into(), Element::Int32);
    graph.typed(
        "Where",
        &[&is_above, &largest, &whole],
        Vec::new(),
        Element::Int32,
    )
}

pub(super) fn translate(
    graph: &mut Graph,
    op: &Elementwise,
    node: &Node,
    inputs: &[Wire],
) -> Result<Wire> {
    let program = graph.program;
    let result = program.values[node.outputs.start].ty.dtype;
    let operand_type = op.operand_type(node.inputs.iter().map(|input| program.spec(input).dtype));
    let element = if operand_type.is_float() || result.is_float() {
        Element::Float
    } else {
        Element::Int32
    };
    match (op.function, inputs) {
        (Function::Cast(_), [x]) => return Ok(saturated(graph, x, result)),
        (Function::StopGradient, [x]) => return Ok(x.clone()),
        (Function::Unary(Unary::Floor | Unary::Round), [x]) if element != Element::Float => {
            return Ok(x.clone());
        }
        (Function::Binary(Binary::Minimum), [a, b]) if operand_type == DType::Bool => {
            return Ok(graph.op("And", &[a, b]));
        }
        (Function::Binary(Binary::Maximum), [a, b]) if operand_type == DType::Bool => {
            return Ok(graph.op("Or", &[a, b]));
        }
        _ => {}
    }

    let mut inputs = inputs.iter();
    let mut operands = Vec::new();
    for (place, literal) in op.literals[..op.function.arity()].iter().enumerate() {
        let is_condition = op.function == Function::Select && place == 0;
        let element = if is_condition { Element::Bool } else { element };
        operands.push(match literal {
            Some(literal) => graph.scalar(literal.value, element),
            None => graph.cast(
                inputs.next().expect("each other operand is an input"),
                element,
            ),
        });
    }
    let operands = Vec::from_iter(&operands);

    let name = node.op.signature().name;
    if op.function == Function::Select {
        Ok(graph.typed("Where", &operands, Vec::new(), element))
    } else if op.function == Function::Unary(Unary::Square) {
        Ok(graph.op("Mul", &[operands[0]; 2]))
    } else if let Some(function) = lookup(&SAME, name) {
        Ok(graph.op(function, &operands))
    } else if let Some(comparison) = lookup(&COMPARISONS, name) {
        let holds = graph.typed(comparison, &operands, Vec::new(), Element::Bool);
        Ok(if op.function == Function::Binary(Binary::NotEqual) {
            graph.op("Not", &[&holds])
        } else {
            holds
        })
    } else {
        Err(unsupported(format!(
            "its operation {name} has no counterpart"
        )))
    }
}
