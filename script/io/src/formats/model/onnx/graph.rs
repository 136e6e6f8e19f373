//! An ONNX graph in the making.
//!
//! Runtimes lack most operations for narrow types, so between the inputs and the outputs every value is
//! carried as `float32`, `int32` or `bool`.

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::{DType, Engine, Result};

use super::depends_on_size;
use super::program::{Program, Size, Use};
use super::proto::{self, Attribute, Dimension, Element, ValueInfo};

/// A value of the ONNX graph.
#[derive(Clone)]
pub(super) struct Wire {
    pub name: String,
    pub element: Element,
}

pub(super) fn stored_as(dtype: DType) -> Element {
    match dtype {
        DType::F16 => Element::Float16,
        DType::BF16 => Element::Bfloat16,
        DType::I32 => Element::Int32,
        DType::U8 => Element::Uint8,
        DType::Bool => Element::Bool,
        _ => Element::Float,
    }
}

pub(super) fn carried_as(dtype: DType) -> Element {
    match dtype {
        DType::Bool => Element::Bool,
        _ if dtype.is_float() => Element::Float,
        _ => Element::Int32,
    }
}

pub(super) struct Graph<'a> {
    pub program: &'a Program,
    pub nodes: Vec<proto::Node>,
    initializers: Vec<proto::Tensor>,
    inputs: Vec<ValueInfo>,
    output_names: Vec<String>,
    taken_names: BTreeSet<String>,
    /// By the program's numbers.
    wires: BTreeMap<usize, Wire>,
    /// Each open size with the first value and axis that had it, and what the inputs call it.
    sizes: Vec<(Size, Wire, usize, Option<String>)>,
}

impl<'a> Graph<'a> {
    pub fn new(program: &'a Program, output_names: Vec<String>) -> Self {
        let (nodes, initializers, inputs, wires, sizes) = Default::default();
        let taken_names = output_names.iter().cloned().chain([String::new()]).collect();
        let mut graph =
            Self { program, nodes, initializers, inputs, output_names, taken_names, wires, sizes };
        for (index, input) in program.values[..program.inputs].iter().enumerate() {
            let name = graph.name(&if program.inputs == 1 {
                "input".into()
            } else {
                format!("input_{}", index + 1)
            });
            let wire = Wire { name, element: stored_as(input.dtype) };
            for (axis, size) in input.shape.iter().enumerate().filter(|(_, size)| size.fixed().is_none()) {
                let label = if axis == 0 { "batch".into() } else { format!("{}_axis_{axis}", wire.name) };
                graph.sizes.push((size.clone(), wire.clone(), axis, Some(label)));
            }
            graph.inputs.push(graph.info(&wire, &input.shape));
            let carried = graph.cast(&wire, carried_as(input.dtype));
            graph.wires.insert(index, carried);
        }
        graph
    }

    /// `wanted`, or something like it that nothing else is called.
    pub fn name(&mut self, wanted: &str) -> String {
        let (mut name, mut number) = (wanted.to_owned(), self.taken_names.len());
        while !self.taken_names.insert(name.clone()) {
            (name, number) = (format!("{wanted}_{number}"), number + 1);
        }
        name
    }

    pub fn info(&self, wire: &Wire, shape: &[Size]) -> ValueInfo {
        let dimension = |size: &Size| Dimension {
            dim_value: size.fixed(),
            dim_param: self
                .sizes
                .iter()
                .find(|(known, ..)| known == size)
                .and_then(|(.., label)| label.clone()),
        };
        ValueInfo::new(&wire.name, wire.element, shape.iter().map(dimension).collect())
    }

    /// A node with outputs of these types. An input with no name is one that is left out.
    pub fn several(
        &mut self,
        op: &str,
        inputs: &[&Wire],
        attribute: Vec<Attribute>,
        outputs: &[Element],
    ) -> Vec<Wire> {
        let wires: Vec<_> = outputs.iter().map(|&element| Wire { name: self.name(op), element }).collect();
        let (input, output) =
            (inputs.iter().map(|wire| wire.name.clone()), wires.iter().map(|wire| wire.name.clone()));
        self.nodes.push(proto::Node {
            input: input.collect(),
            output: output.collect(),
            op_type: op.into(),
            attribute,
        });
        wires
    }

    pub fn typed(
        &mut self,
        op: &str,
        inputs: &[&Wire],
        attributes: Vec<Attribute>,
        element: Element,
    ) -> Wire {
        self.several(op, inputs, attributes, &[element]).swap_remove(0)
    }

    /// A node whose output has the type of its first input.
    pub fn with(&mut self, op: &str, inputs: &[&Wire], attributes: Vec<Attribute>) -> Wire {
        self.typed(op, inputs, attributes, inputs[0].element)
    }

    pub fn op(&mut self, op: &str, inputs: &[&Wire]) -> Wire {
        self.with(op, inputs, Vec::new())
    }

    /// A node whose second input is a list of axes.
    pub fn along(&mut self, op: &str, x: &Wire, axes: &[i64]) -> Wire {
        let axes = self.ints(axes);
        self.op(op, &[x, &axes])
    }

    pub fn transpose(&mut self, x: &Wire, order: &[i64]) -> Wire {
        self.with("Transpose", &[x], vec![Attribute::list("perm", order)])
    }

    pub fn cast(&mut self, x: &Wire, element: Element) -> Wire {
        if x.element == element {
            return x.clone();
        }
        self.typed("Cast", &[x], vec![Attribute::int("to", element as i64)], element)
    }

    fn initializer(&mut self, wanted: &str, element: Element, dims: Vec<i64>, bytes: Vec<u8>) -> Wire {
        let name = self.name(wanted);
        self.initializers.push(proto::Tensor {
            dims,
            data_type: element as i32,
            name: name.clone(),
            raw_data: Some(bytes),
        });
        Wire { name, element }
    }

    pub fn ints(&mut self, values: &[i64]) -> Wire {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.initializer("ints", Element::Int64, vec![values.len() as i64], bytes)
    }

    /// One number, in a type that values are carried in.
    pub fn scalar(&mut self, value: f64, element: Element) -> Wire {
        let bytes = match element {
            Element::Bool => vec![u8::from(value != 0.0)],
            Element::Int32 => (value as i32).to_le_bytes().into(),
            _ => (value as f32).to_le_bytes().into(),
        };
        self.initializer("number", element, Vec::new(), bytes)
    }

    /// `x` repeated to fill `shape`.
    pub fn expand(&mut self, x: &Wire, shape: &[Size]) -> Result<Wire> {
        let shape = self.shape(shape, false)?;
        Ok(self.op("Expand", &[x, &shape]))
    }

    /// Sizes as a tensor. With `for_reshape`, one that no value has yet is left for `Reshape` to work out.
    pub fn shape(&mut self, sizes: &[Size], for_reshape: bool) -> Result<Wire> {
        let mut may_infer = for_reshape;
        if let Some(fixed) = sizes.iter().map(Size::fixed).collect::<Option<Vec<_>>>() {
            return Ok(self.ints(&fixed));
        }
        let is_lone = sizes.iter().filter(|size| size.fixed().is_none()).count() == 1;
        if for_reshape && is_lone && sizes.iter().all(|size| size.fixed() != Some(0)) {
            return Ok(self.ints(&Vec::from_iter(sizes.iter().map(|size| size.fixed().unwrap_or(-1)))));
        }
        let mut parts = Vec::new();
        for size in sizes {
            let source = self
                .sizes
                .iter()
                .find(|(known, ..)| known == size)
                .map(|(_, wire, axis, _)| (wire.clone(), *axis as i64));
            parts.push(match (size.fixed(), source) {
                (Some(fixed), _) => self.ints(&[fixed]),
                (_, Some((wire, axis))) => {
                    let range = vec![Attribute::int("start", axis), Attribute::int("end", axis + 1)];
                    self.typed("Shape", &[&wire], range, Element::Int64)
                }
                _ if std::mem::take(&mut may_infer) => self.ints(&[-1]),
                _ => return Err(depends_on_size("the shape of one of its values")),
            });
        }
        Ok(self.with("Concat", &Vec::from_iter(&parts), vec![Attribute::int("axis", 0)]))
    }

    pub fn reshape(&mut self, x: &Wire, from: &[Size], to: &[Size]) -> Result<Wire> {
        if from == to {
            return Ok(x.clone());
        }
        let is_one = |size: &&Size| size.fixed() == Some(1);
        let ones = |shape: &[Size]| {
            Vec::from_iter((0..).zip(shape).filter(|(_, size)| is_one(size)).map(|(axis, _)| axis))
        };
        let mut wire = x.clone();
        // Saying that only axes of size one come and go keeps the other sizes known to whoever reads the file.
        if from.iter().filter(|size| !is_one(size)).eq(to.iter().filter(|size| !is_one(size))) {
            for (op, axes) in [("Squeeze", ones(from)), ("Unsqueeze", ones(to))] {
                wire = if axes.is_empty() { wire } else { self.along(op, &wire, &axes) };
            }
        } else {
            let shape = self.shape(to, true)?;
            let is_empty = to.iter().any(|size| size.fixed() == Some(0));
            wire = self.with(
                "Reshape",
                &[x, &shape],
                Vec::from_iter(is_empty.then(|| Attribute::int("allowzero", 1))),
            );
            self.note_sizes(&wire, to);
        }
        Ok(wire)
    }

    fn note_sizes(&mut self, wire: &Wire, shape: &[Size]) {
        for (axis, size) in shape.iter().enumerate() {
            if size.fixed().is_none() && self.sizes.iter().all(|(known, ..)| known != size) {
                self.sizes.push((size.clone(), wire.clone(), axis, None));
            }
        }
    }

    /// Takes `result` as a value of the program, rounded as its type demands.
    pub fn define(&mut self, value: usize, result: Wire) {
        let value_of = &self.program.values[value];
        let rounded = self.cast(&result, stored_as(value_of.dtype));
        let wire = self.cast(&rounded, carried_as(value_of.dtype));
        self.note_sizes(&wire, &value_of.shape);
        self.wires.insert(value, wire);
    }

    pub fn read(&mut self, used: &Use) -> Result<Wire> {
        let value = &self.program.values[used.value];
        if let (Some((name, tensor)), false) = (&value.tensor, self.wires.contains_key(&used.value)) {
            let (element, mut bytes) = (carried_as(value.dtype), tensor.to_bytes()?);
            if element != stored_as(value.dtype) {
                let wide = if element == Element::Float { DType::F32 } else { DType::I32 };
                bytes = Engine::cpu()
                    .tensor_from_bytes(tensor.shape(), value.dtype, &bytes)?
                    .astype(wide)?
                    .to_bytes()?;
            }
            let wire = self.initializer(
                name,
                element,
                tensor.shape().iter().map(|&size| size as i64).collect(),
                bytes,
            );
            self.wires.insert(used.value, wire);
        }
        let wire = self.wires.get(&used.value).cloned();
        let wire = wire.ok_or_else(|| super::unsupported("it uses a by-product of an operation"))?;
        self.reshape(&wire, &value.shape, &used.shape)
    }

    pub fn finish(mut self, name: String) -> Result<proto::Graph> {
        let mut output = Vec::new();
        for (used, name) in self.program.outputs.iter().zip(std::mem::take(&mut self.output_names)) {
            let wire = self.read(used)?;
            let Wire { name: inner, element } =
                self.cast(&wire, stored_as(self.program.values[used.value].dtype));
            output.push(self.info(&Wire { name: name.clone(), element }, &used.shape));
            self.nodes.push(proto::Node {
                input: vec![inner],
                output: vec![name],
                op_type: "Identity".into(),
                attribute: vec![],
            });
        }
        // Only what the outputs need is kept.
        let mut needed: BTreeSet<String> = output.iter().map(|info| info.name.clone()).collect();
        let mut node = Vec::new();
        for candidate in self.nodes.into_iter().rev() {
            if candidate.output.iter().any(|name| needed.contains(name)) {
                let inner =
                    candidate.attribute.iter().flat_map(|attribute| &attribute.g).flat_map(|body| &body.node);
                needed.extend(inner.chain([&candidate]).flat_map(|node| node.input.clone()));
                node.push(candidate);
            }
        }
        node.reverse();
        self.initializers.retain(|tensor| needed.contains(&tensor.name));
        Ok(proto::Graph { node, name, initializer: self.initializers, input: self.inputs, output })
    }
}
