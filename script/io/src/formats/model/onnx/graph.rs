//! An ONNX graph in the making.
//!
//! Runtimes lack most operations for narrow types, so between the inputs and the outputs every
//! value is carried as `float32`, `int32` or `bool`.

use std::collections::{BTreeMap, BTreeSet};

use nnscript_core::{DType, Engine, Result, Size, Sizes};
use nnscript_engine::program::{Program, Source, Use};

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

/// An open axis of an input.
pub(super) struct OpenAxis {
    pub size: Size,
    pub input: Wire,
    pub axis: usize,
    /// What the file calls its size.
    label: String,
}

pub(super) struct Graph<'a> {
    pub program: &'a Program,
    /// For each of the program's values, whether its outputs depend on it.
    pub is_needed: Vec<bool>,
    pub nodes: Vec<proto::Node>,
    pub open_axes: Vec<OpenAxis>,
    initializers: Vec<proto::Tensor>,
    inputs: Vec<ValueInfo>,
    output_names: Vec<String>,
    taken_names: BTreeSet<String>,
    /// By the program's numbers.
    wires: BTreeMap<usize, Wire>,
}

impl<'a> Graph<'a> {
    pub fn new(
        program: &'a Program,
        input_names: &[Option<String>],
        output_names: Vec<String>,
    ) -> Self {
        let mut graph = Self {
            program,
            is_needed: program.needed_values(),
            nodes: Vec::new(),
            open_axes: Vec::new(),
            initializers: Vec::new(),
            inputs: Vec::new(),
            taken_names: output_names
                .iter()
                .cloned()
                .chain([String::new()])
                .collect(),
            output_names,
            wires: BTreeMap::new(),
        };
        for (index, input) in program.values[..program.inputs].iter().enumerate() {
            let wanted = if let Some(name) = &input_names[index] {
                name.clone()
            } else if program.inputs == 1 {
                "input".into()
            } else {
                format!("input_{}", index + 1)
            };
            let wire = Wire {
                name: graph.name(&wanted),
                element: stored_as(input.ty.dtype),
            };
            for (axis, size) in input.ty.sizes.iter().enumerate() {
                if size.fixed().is_none() {
                    let label = if axis == 0 {
                        "batch".into()
                    } else {
                        format!("{}_axis_{axis}", wire.name)
                    };
                    graph.open_axes.push(OpenAxis {
                        size,
                        input: wire.clone(),
                        axis,
                        label,
                    });
                }
            }
            graph.inputs.push(graph.info(&wire, &input.ty.sizes));
            let carried = graph.cast(&wire, carried_as(input.ty.dtype));
            graph.wires.insert(index, carried);
        }
        graph
    }

    /// `wanted`, or something like it that nothing else is called.
    pub fn name(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        let mut number = self.taken_names.len();
        while !self.taken_names.insert(name.clone()) {
            (name, number) = (format!("{wanted}_{number}"), number + 1);
        }
        name
    }

    pub fn info(&self, wire: &Wire, sizes: &Sizes) -> ValueInfo {
        let dimension = |size: Size| {
            let open = self.open_axes.iter().find(|open| open.size == size);
            Dimension {
                dim_value: size.fixed(),
                dim_param: open.map(|open| open.label.clone()),
            }
        };
        ValueInfo::new(
            &wire.name,
            wire.element,
            sizes.iter().map(dimension).collect(),
        )
    }

    /// A node with outputs of these types. An input with no name is one that is left out.
    pub fn several(
        &mut self,
        op: &str,
        inputs: &[&Wire],
        attribute: Vec<Attribute>,
        outputs: &[Element],
    ) -> Vec<Wire> {
        let wires: Vec<_> = outputs
            .iter()
            .map(|&element| Wire {
                name: self.name(op),
                element,
            })
            .collect();
        let input = inputs.iter().map(|wire| wire.name.clone());
        let output = wires.iter().map(|wire| wire.name.clone());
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
        self.several(op, inputs, attributes, &[element])
            .swap_remove(0)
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
        self.typed(
            "Cast",
            &[x],
            vec![Attribute::int("to", element as i64)],
            element,
        )
    }

    fn initializer(
        &mut self,
        wanted: &str,
        element: Element,
        dims: Vec<i64>,
        bytes: Vec<u8>,
    ) -> Wire {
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
        let bytes = values
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .collect();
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

    /// Takes `result` as a value of the program, rounded as its type demands.
    pub fn define(&mut self, value: usize, result: Wire) {
        let dtype = self.program.values[value].ty.dtype;
        let rounded = self.cast(&result, stored_as(dtype));
        let wire = self.cast(&rounded, carried_as(dtype));
        self.wires.insert(value, wire);
    }

    pub fn read(&mut self, used: &Use) -> Result<Wire> {
        if !self.wires.contains_key(&used.value) {
            let wire = self.store(used.value)?;
            self.wires.insert(used.value, wire);
        }
        let wire = self.wires[&used.value].clone();
        self.reshape(
            &wire,
            &self.program.values[used.value].ty.sizes,
            &used.sizes,
        )
    }

    /// Writes a weight or a constant into the file.
    fn store(&mut self, value: usize) -> Result<Wire> {
        let (name, tensor) = match self.program.values[value].source {
            Source::Constant(index) => (
                Some("constant".into()),
                self.program.constants[index].clone(),
            ),
            Source::Variable(index) => {
                let variable = &self.program.variables[index];
                (variable.name(), variable.value()?)
            }
            Source::Input(_) | Source::Node(_) => {
                return Err(super::unsupported("it uses a by-product of an operation"));
            }
        };
        let element = carried_as(tensor.dtype());
        let mut bytes = tensor.to_bytes()?;
        if element != stored_as(tensor.dtype()) {
            let wide = if element == Element::Float {
                DType::F32
            } else {
                DType::I32
            };
            bytes = Engine::cpu()
                .tensor_from_bytes(tensor.shape(), tensor.dtype(), &bytes)?
                .astype(wide)?
                .to_bytes()?;
        }
        let dims = tensor.shape().iter().map(|&size| size as i64).collect();
        Ok(self.initializer(name.as_deref().unwrap_or("variable"), element, dims, bytes))
    }

    pub fn finish(mut self, name: String) -> Result<proto::Graph> {
        let mut output = Vec::new();
        for (used, name) in self
            .program
            .outputs
            .iter()
            .zip(std::mem::take(&mut self.output_names))
        {
            let wire = self.read(used)?;
            let Wire {
                name: inner,
                element,
            } = self.cast(&wire, stored_as(self.program.values[used.value].ty.dtype));
            output.push(self.info(
                &Wire {
                    name: name.clone(),
                    element,
                },
                &used.sizes,
            ));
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
                let inner = candidate
                    .attribute
                    .iter()
                    .flat_map(|attribute| &attribute.g)
                    .flat_map(|body| &body.node);
                needed.extend(
                    inner
                        .chain([&candidate])
                        .flat_map(|node| node.input.clone()),
                );
                node.push(candidate);
            }
        }
        node.reverse();
        self.initializers
            .retain(|tensor| needed.contains(&tensor.name));
        Ok(proto::Graph {
            node,
            name,
            initializer: self.initializers,
            input: self.inputs,
            output,
        })
    }
}
