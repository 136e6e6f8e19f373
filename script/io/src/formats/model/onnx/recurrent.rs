//! Recurrences: as ONNX's own `LSTM`, `GRU` and `RNN` where those will do, and else step by step in
//! a `Scan`, which takes any mask.

use nnscript_core::{Result, Sizes};
use nnscript_engine::op::{Binary, Cell, Function, Op};
use nnscript_engine::program::{Node, Use};

use super::graph::{Graph, Wire};
use super::proto::{self, Attribute, Element};

/// The operands of a recurrence.
struct Operands<'a> {
    /// The inputs times their kernel, plus the bias: `[batch, steps, gates * units]`.
    projected: &'a Wire,
    kernel: &'a Wire,
    /// The first state, and an LSTM's first cell.
    first: [Option<&'a Wire>; 2],
    mask: Option<&'a Wire>,
    /// What a GRU adds to its candidate's recurrent sum.
    bias: Option<&'a Wire>,
    units: i64,
}

/// The states of all steps, and perhaps an LSTM's cells.
pub(super) fn translate(
    graph: &mut Graph,
    cell: Cell,
    node: &Node,
    inputs: &[Wire],
) -> Result<Vec<Wire>> {
    let given =
        |index: usize| Some(&inputs[index]).filter(|_| node.inputs[index].sizes.shape() != [0]);
    let units = node.inputs[1].sizes.shape()[0] as i64;
    let operands = Operands {
        projected: &inputs[0],
        kernel: &inputs[1],
        first: [2, 3].map(given),
        mask: given(4),
        bias: given(5),
        units,
    };
    let needs_cells = graph.is_needed[node.outputs.start + 1];
    match projection(graph, &node.inputs[0]).filter(|_| operands.mask.is_none() && !needs_cells) {
        Some(projection) => whole(graph, cell, &operands, projection).map(|states| vec![states]),
        None => scan(graph, cell, node, &operands),
    }
}

/// The sequences, the kernel and any bias that the projections were made from.
fn projection<'a>(
    graph: &Graph<'a>,
    projected: &Use,
) -> Option<(&'a Use, &'a Use, Option<&'a Use>)> {
    let program = graph.program;
    let maker = |used: &Use| {
        program
            .maker(used.value)
            .filter(|_| program.values[used.value].ty.sizes == used.sizes)
    };
    let mut node = maker(projected)?;
    let mut bias = None;
    if let (Op::Elementwise(op), [product, added]) = (&node.op, &node.inputs[..])
        && op.function == Function::Binary(Binary::Add)
        && added.sizes.iter().eq(projected.sizes.of(2..3))
    {
        node = maker(product)?;
        bias = Some(added);
    }
    let (Op::MatMul(op), [x, kernel]) = (&node.op, &node.inputs[..]) else {
        return None;
    };
    (op.transposed == [false, false] && x.sizes.rank() == 3 && kernel.sizes.rank() == 2)
        .then_some((x, kernel, bias))
}

fn whole(
    graph: &mut Graph,
    cell: Cell,
    operands: &Operands,
    (x, kernel, bias): (&Use, &Use, Option<&Use>),
) -> Result<Wire> {
    // Where each of ONNX's gates is among ours.
    let (op, gates): (_, &[i64]) = match cell {
        Cell::Lstm => ("LSTM", &[0, 3, 1, 2]),
        Cell::Gru => ("GRU", &[0, 1, 2]),
        Cell::Simple => ("RNN", &[0]),
    };
    let units = operands.units;
    let sums = gates.len() as i64 * operands.units;
    let order = graph.ints(&Vec::from_iter(
        gates
            .iter()
            .flat_map(|gate| gate * units..(gate + 1) * units),
    ));
    let x = graph.read(x)?;
    let kernel = graph.read(kernel)?;
    let [kernel, recurrent] = [&kernel, operands.kernel].map(|matrix| {
        let rows = graph.transpose(matrix, &[1, 0]);
        let rows = graph.op("Gather", &[&rows, &order]);
        graph.along("Unsqueeze", &rows, &[0])
    });

    let zero = graph.scalar(0.0, Element::Float);
    let mut biases = vec![match bias.map(|bias| graph.read(bias)).transpose()? {
        Some(bias) => graph.op("Gather", &[&bias, &order]),
        None => graph.along("Expand", &zero, &[sums]),
    }];
    biases.push(graph.along(
        "Expand",
        &zero,
        &[sums - operands.bias.map_or(0, |_| units)],
    ));
    let biases = graph.with(
        "Concat",
        &Vec::from_iter(biases.iter().chain(operands.bias)),
        vec![Attribute::int("axis", 0)],
    );

    let absent = Wire {
        name: String::new(),
        element: Element::Int32,
    };
    let mut inputs = vec![
        graph.transpose(&x, &[1, 0, 2]),
        kernel,
        recurrent,
        graph.along("Unsqueeze", &biases, &[0]),
        absent,
    ];
    inputs.extend(
        operands
            .first
            .into_iter()
            .flatten()
            .map(|state| graph.along("Unsqueeze", state, &[0])),
    );
    let mut options = vec![Attribute::int("hidden_size", units)];
    options.extend((cell == Cell::Gru).then(|| Attribute::int("linear_before_reset", 1)));
    let states = graph.with(op, &Vec::from_iter(&inputs), options);
    let states = graph.along("Squeeze", &states, &[1]);
    Ok(graph.transpose(&states, &[1, 0, 2]))
}

fn scan(graph: &mut Graph, cell: Cell, node: &Node, operands: &Operands) -> Result<Vec<Wire>> {
    let projected = &node.inputs[0].sizes;
    let count = if cell == Cell::Lstm { 2 } else { 1 };
    let state_shape = projected.splice(1..3, [operands.units])?;
    let zero = graph.scalar(0.0, Element::Float);
    let zeros = graph.expand(&zero, &state_shape)?;

    let outer = std::mem::take(&mut graph.nodes);
    let mut input = Vec::new();
    let mut take = |element, shape: &Sizes| {
        let wire = Wire {
            name: graph.name("step"),
            element,
        };
        input.push(graph.info(&wire, shape));
        wire
    };
    let states: Vec<_> = (0..count)
        .map(|_| take(Element::Float, &state_shape))
        .collect();
    let x = take(Element::Float, &projected.without(1..2)?);
    let batch = projected.without(1..3)?;
    let is_real = operands.mask.map(|_| take(Element::Bool, &batch));
    let mut next = step(graph, cell, operands, &x, &states);
    if let Some(is_real) = is_real {
        let is_real = graph.along("Unsqueeze", &is_real, &[1]);
        for (next, state) in next.iter_mut().zip(&states) {
            *next = graph.typed(
                "Where",
                &[&is_real, next, state],
                Vec::new(),
                Element::Float,
            );
        }
    }
    let copies: Vec<_> = next
        .iter()
        .map(|state| graph.op("Identity", &[state]))
        .collect();
    let output = next
        .iter()
        .chain(&copies)
        .map(|state| graph.info(state, &state_shape))
        .collect();
    let body = proto::Graph {
        node: std::mem::replace(&mut graph.nodes, outer),
        name: graph.name("body"),
        initializer: vec![],
        input,
        output,
    };

    let sequences = Vec::from_iter([operands.projected].into_iter().chain(operands.mask));
    let options = vec![
        Attribute::graph("body", body),
        Attribute::int("num_scan_inputs", sequences.len() as i64),
        Attribute::list("scan_input_axes", vec![1; sequences.len()]),
        Attribute::list("scan_output_axes", vec![1; count]),
    ];
    let inputs = Vec::from_iter(
        operands.first[..count]
            .iter()
            .map(|first| first.unwrap_or(&zeros))
            .chain(sequences),
    );
    Ok(graph
        .several("Scan", &inputs, options, &vec![Element::Float; 2 * count])
        .split_off(count))
}

/// The states after one step.
fn step(
    graph: &mut Graph,
    cell: Cell,
    operands: &Operands,
    x: &Wire,
    states: &[Wire],
) -> Vec<Wire> {
    let split = |graph: &mut Graph, sums: &Wire, gates: usize| {
        let options = vec![
            Attribute::int("axis", 1),
            Attribute::int("num_outputs", gates as i64),
        ];
        graph.several("Split", &[sums], options, &vec![Element::Float; gates])
    };
    let recurrent = graph.op("MatMul", &[&states[0], operands.kernel]);
    let sums = graph.op("Add", &[x, &recurrent]);
    match cell {
        Cell::Lstm => {
            let sums = split(graph, &sums, 4);
            let [input, forget, output] = [0, 1, 3].map(|gate| graph.op("Sigmoid", &[&sums[gate]]));
            let candidate = graph.op("Tanh", &[&sums[2]]);
            let kept = graph.op("Mul", &[&forget, &states[1]]);
            let added = graph.op("Mul", &[&input, &candidate]);
            let cell = graph.op("Add", &[&kept, &added]);
            let squashed = graph.op("Tanh", &[&cell]);
            vec![graph.op("Mul", &[&output, &squashed]), cell]
        }
        Cell::Gru => {
            let [sums, x, recurrent] = [&sums, x, &recurrent].map(|all| split(graph, all, 3));
            let [update, reset] = [0, 1].map(|gate| graph.op("Sigmoid", &[&sums[gate]]));
            let seen = match operands.bias {
                Some(bias) => graph.op("Add", &[&recurrent[2], bias]),
                None => recurrent[2].clone(),
            };
            let seen = graph.op("Mul", &[&reset, &seen]);
            let sum = graph.op("Add", &[&x[2], &seen]);
            let candidate = graph.op("Tanh", &[&sum]);
            let change = graph.op("Sub", &[&states[0], &candidate]);
            let kept = graph.op("Mul", &[&update, &change]);
            vec![graph.op("Add", &[&kept, &candidate])]
        }
        Cell::Simple => vec![graph.op("Tanh", &[&sums])],
    }
}
