//! A model's prediction as an ONNX file.
//!
//! It is translated operation by operation rather than layer by layer, so custom layers and masks
//! need nothing of their own.

mod attention;
mod elementwise;
mod graph;
mod operations;

mod proto;
mod recurrent;
mod sizes;
mod windows;

use std::path::Path;

use nnscript_core::nn::Model;
use nnscript_core::{Error, ErrorKind, Result};
use nnscript_engine::op::Op;
use nnscript_engine::program::Program;
use nnscript_nn::binding::inference_program;
use prost::Message;

use self::graph::Graph;

use crate::formats::{json, unwritable, write_whole};

const IR_VERSION: i64 = 8;
const OPSET: i64 = 18;
/// Protocol Buffers' own limit.
const MAX_BYTES: usize = i32::MAX as usize;

const REFUSAL: &str = "the model cannot be exported to ONNX";

fn unsupported(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Argument, format!("{REFUSAL}: {why}"))
}

/// For what ONNX needs as a fixed number.
fn depends_on_size(what: &str) -> Error {
    unsupported(format!("{what} depends on a size that is left open"))
        .with_help("give the Input fixed sizes")
}

/// Writes the model's inference graph as an ONNX file.
pub fn export(path: &Path, model: &Model) -> Result<()> {
    let metadata = json::from_value(&model.metadata())
        .ok()
        .filter(|it| *it != serde_json::json!({}));
    let file = proto::Model {
        ir_version: IR_VERSION,
        producer_name: "nnscript".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(translate(model)?),
        opset_import: vec![proto::OperatorSet {
            domain: Some(String::new()),
            version: OPSET,
        }],
        metadata_props: Vec::from_iter(metadata.map(|it| proto::Entry {
            key: "metadata".into(),
            value: it.to_string(),
        })),
    };
    match file.encoded_len() {
        ..=MAX_BYTES => write_whole(path, |writer| writer.write_all(&file.encode_to_vec())),
        bytes => Err(unwritable(
            path,
            format!("it would have {bytes} bytes, and an ONNX file can have {MAX_BYTES}"),
        )),
    }
}

pub(super) fn translate(model: &Model) -> Result<proto::Graph> {
    let program = inference_program(model).map_err(|error| error.within(REFUSAL))?;
    check_keeps_no_state(&program)?;
    let mut graph = Graph::new(&program, &model.input_names(), model.output_names());
    for node in &program.nodes {
        if !graph.is_needed[node.outputs.clone()].contains(&true) {
            continue;
        }
        // The runtime draws its own random numbers, and has no use for a stream's state.
        let needed = if matches!(node.op, Op::Random(_)) {
            &[]
        } else {
            &node.inputs[..]
        };
        let inputs = needed
            .iter()
            .map(|used| graph.read(used))
            .collect::<Result<Vec<_>>>()?;
        let results = operations::translate(&mut graph, node, &inputs)?;
        for (value, result) in node.outputs.clone().zip(results) {
            graph.define(value, result);
        }
    }
    graph.finish(model.name())
}

/// An ONNX graph has no variables. A random stream's state is no loss, since the runtime has its
/// own.
fn check_keeps_no_state(program: &Program) -> Result<()> {
    for (index, value) in program.values.iter().enumerate() {
        let is_random = program
            .maker(index)
            .is_some_and(|node| matches!(node.op, Op::Random(_)));
        if let Some(variable) = value.assigned_to.filter(|_| !is_random) {
            let why = format!(
                "it assigns to {:?} when it predicts",
                program.variables[variable]
            );
            return Err(
                unsupported(why).with_help("pass the state in and out as an input and an output")
            );
        }
    }
    Ok(())
}
