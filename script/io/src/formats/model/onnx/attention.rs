//! Attention in ONNX's plain operations, which every runtime has.

use nnscript_core::{Result, Sizes};
use nnscript_engine::op::Attention;
use nnscript_engine::program::Node;

use super::graph::{Graph, Wire};
use super::proto::{Attribute, Element};
use super::unsupported;

/// The result, and the logarithm of each softmax's denominator.
pub(super) fn translate(
    graph: &mut Graph,
    op: &Attention,
    node: &Node,
    inputs: &[Wire],
) -> Result<Vec<Wire>> {
    if op.dropout > 0.0 {
        return Err(unsupported(
            "its attention has dropout even when it predicts",
        ));
    }
    let [of_query, of_key, of_value, of_mask] = [0, 1, 2, 3].map(|input| &node.inputs[input].sizes);
    let heads = of_query.shape()[2];
    let scale = graph.scalar(op.scale, Element::Float);
    let query = graph.op("Mul", &[&inputs[0], &scale]);
    let query = graph.transpose(&query, &[0, 2, 1, 3]);
    let key = for_each_head(graph, &inputs[1], of_key, heads);
    let key = graph.transpose(&key, &[0, 2, 3, 1]);
    let value = for_each_head(graph, &inputs[2], of_value, heads);
    let value = graph.transpose(&value, &[0, 2, 1, 3]);
    let mut logits = graph.op("MatMul", &[&query, &key]);

    let mut masks = Vec::from_iter((of_mask.rank() == 4).then(|| inputs[3].clone()));
    if op.causal {
        let queries = graph.count_to(&of_query.get(1))?;
        let queries = graph.along("Unsqueeze", &queries, &[1]);
        let keys = graph.count_to(&of_key.get(1))?;
        masks.push(graph.typed(
            "GreaterOrEqual",
            &[&queries, &keys],
            Vec::new(),
            Element::Bool,
        ));
    }
    let never = graph.scalar(f64::NEG_INFINITY, Element::Float);
    let select = |graph: &mut Graph, operands: [&Wire; 3]| {
        graph.typed("Where", &operands, Vec::new(), Element::Float)
    };
    for mask in &masks {
        logits = select(graph, [mask, &logits, &never]);
    }

    // The largest score is `exp(top - log denominator)`.
    let scores = graph.op("Softmax", &[&logits]);
    let last = graph.ints(&[-1]);
    let [top, top_score] = [&logits, &scores].map(|x| graph.op("ReduceMax", &[x, &last]));
    let log_top_score = graph.op("Log", &[&top_score]);
    let mut log_denominators = graph.op("Sub", &[&top, &log_top_score]);
    let mut result = graph.op("MatMul", &[&scores, &value]);
    if of_mask.rank() == 4 {
        let sees_any = graph.typed("Greater", &[&top, &never], Vec::new(), Element::Bool);
        let zero = graph.scalar(0.0, Element::Float);
        result = select(graph, [&sees_any, &result, &zero]);
        log_denominators = select(graph, [&sees_any, &log_denominators, &never]);
    }
    let log_denominators = graph.along("Squeeze", &log_denominators, &[-1]);
    Ok(vec![
        graph.transpose(&result, &[0, 2, 1, 3]),
        graph.transpose(&log_denominators, &[0, 2, 1]),
    ])
}

/// Keys or values with each head repeated for those of the queries that share it.
fn for_each_head(graph: &mut Graph, x: &Wire, sizes: &Sizes, heads: usize) -> Wire {
    let group = heads / sizes.shape()[2];
    if group == 1 {
        return x.clone();
    }
    let shared = graph.ints(&Vec::from_iter(
        (0..heads).map(|head| (head / group) as i64),
    ));
    graph.with("Gather", &[x, &shared], vec![Attribute::int("axis", 2)])
}
