//! Writes the PTX of a fusion: straight code that loads its inputs, computes in registers, and stores.
//!
//! Its arguments are, in this order: the number of positions; the address of the plan's `Fault`; for each term an
//! input's address and divisors, or a constant; and the outputs' addresses.

use std::fmt::Write;

use super::{Source, committed, inlined};

/// What a fusion computes, without any size, address or constant.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Structure {
    /// Whether each thread takes four neighbouring positions, with vector loads and stores, and not one.
    pub by_quads: bool,
    /// Whether positions take 64 bits.
    pub is_long: bool,
    pub terms: Vec<Operation>,
    /// Each one's term, and the name and the size of its type.
    pub outputs: Vec<(usize, (&'static str, usize))>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Operation {
    Load(Input),
    OpResult,
    Constant,
    /// A function by its name, and the terms that it takes.
    Apply(&'static str, Vec<usize>),
}

/// How an input is read. See the kernels' `Broadcast`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Input {
    /// The name and the size of its type.
    pub dtype: (&'static str, usize),
    pub axes: usize,
    pub innermost_is_kept: bool,
}

/// What `run_epilogue` in `hardware.cuh` leaves in a kernel, before its position, count and step, and four results.
const EPILOGUE_MARK: &str = "\t// epilogue ";

impl Structure {
    pub(super) fn on_its_own(&self, name: &str) -> Source {
        let mut source = Source {
            name: name.into(),
            target: "sm_50",
            argument_bytes: 0,
            bounds: ".maxntid 256, 1, 1\n",
            body: String::new(),
        };
        let mut writer = Writer::new(self, &source);
        writer.find_position();
        writer.evaluate();
        source.argument_bytes = writer.next_argument;
        source.body = format!("{}{}$DONE:\n\tret;", writer.declarations(), writer.text);
        source
    }

    pub(super) fn as_epilogue(&self, mut kernel: Source) -> Source {
        let mut writer = Writer::new(self, &kernel);
        if !self.by_quads {
            writer.spread();
        }
        writer.evaluate();
        let mut body = String::new();
        for line in kernel.body.split_inclusive('\n') {
            let Some(operands) = line.strip_prefix(EPILOGUE_MARK) else {
                body += line;
                continue;
            };
            body += "\t{\n";
            body += &writer.declarations();
            let registers = [
                "position", "count", "step", "result0", "result1", "result2", "result3",
            ];
            for (register, operand) in registers.iter().zip(operands.split_whitespace()) {
                body += &format!("\tmov.b32 %{register}, {operand};\n");
            }
            body += &format!(
                "\t// The epilogue starts.\n{}\t// The epilogue ends.\n\t}}\n",
                writer.text
            );
        }
        kernel.argument_bytes = writer.next_argument;
        kernel.body = body;
        kernel
    }
}

struct Writer<'a> {
    structure: &'a Structure,
    text: String,
    parameter: String,
    /// Where the fusion's arguments start in the kernel's, and where the next one is.
    first_argument: usize,
    next_argument: usize,
    /// The type of a position.
    index: &'static str,
    /// The registers `%v` that are in use, which hold values.
    values: usize,
    /// The registers that hold the positions of its loads and stores.
    positions: &'static [&'static str],
}

/// Adds an instruction to a [`Writer`].
macro_rules! emit {
    ($writer:ident, $($format:tt)+) => {
        writeln!($writer.text, "\t{};", format_args!($($format)+)).expect("a string takes any text")
    };
}

impl<'a> Writer<'a> {
    fn new(structure: &'a Structure, kernel: &Source) -> Self {
        Self {
            structure,
            text: String::new(),
            parameter: kernel.parameter(),
            first_argument: kernel.argument_bytes,
            next_argument: kernel.argument_bytes + 2 * size_of::<u64>(),
            index: if structure.is_long { "u64" } else { "u32" },
            values: 0,
            positions: &["%position"],
        }
    }

    fn declarations(&self) -> String {
        format!(
            "\t.reg .pred %test;\n\t.reg .b64 %address, %fault, %wide;\n\
             \t.reg .{} %position, %place<3>, %rest, %quotient, %size, %stride, %offset;\n\
             \t.reg .b32 %count, %step, %word, %shift, %result<4>, %v<{}>;\n",
            self.index, self.values
        )
    }

    /// The neighbouring elements that each load or store moves.
    fn width(&self) -> usize {
        if self.structure.by_quads { 4 } else { 1 }
    }

    fn argument(&self, offset: usize) -> String {
        format!("[{}+{offset}]", self.parameter)
    }

    /// The next eight bytes of the arguments.
    fn take_argument(&mut self) -> String {
        self.next_argument += size_of::<u64>();
        self.argument(self.next_argument - size_of::<u64>())
    }

    fn new_value(&mut self) -> String {
        self.values += 1;
        format!("%v{}", self.values - 1)
    }

    fn find_position(&mut self) {
        let index = self.index;
        let width = self.width();
        let len = self.argument(self.first_argument);
        emit!(self, "mov.u32 %word, %ctaid.x");
        emit!(self, "mov.u32 %shift, %tid.x");
        if self.structure.is_long {
            emit!(self, "cvt.u64.u32 %position, %shift");
            emit!(self, "mad.wide.u32 %position, %word, 256, %position");
        } else {
            emit!(self, "mad.lo.u32 %position, %word, 256, %shift");
        }
        emit!(self, "mul.lo.{index} %position, %position, {width}");
        emit!(self, "ld.param.{index} %size, {len}");
        emit!(self, "setp.ge.{index} %test, %position, %size");
        emit!(self, "@%test bra $DONE");
    }

    /// Makes an epilogue work on four single positions at once, so that all their loads are in flight together. Those
    /// beyond `%count` repeat the first, and store what it stores.
    fn spread(&mut self) {
        self.positions = &["%position", "%place0", "%place1", "%place2"];
        for (lane, place) in self.positions.iter().enumerate().skip(1) {
            emit!(self, "setp.gt.u32 %test, %count, {lane}");
            emit!(self, "mad.lo.u32 {place}, %step, {lane}, %position");
            emit!(self, "selp.b32 {place}, {place}, %position, %test");
            emit!(
                self,
                "selp.b32 %result{lane}, %result{lane}, %result0, %test"
            );
        }
    }

    /// Every load comes before any store, since an output may overwrite an input.
    fn evaluate(&mut self) {
        let structure = self.structure;
        let lanes = self.width() * self.positions.len();
        let fault = self.argument(self.first_argument + size_of::<u64>());
        let halted = self.new_value();
        emit!(self, "ld.param.u64 %fault, {fault}");
        emit!(self, "cvta.to.global.u64 %fault, %fault");
        emit!(self, "ld.global.u32 {halted}, [%fault]");

        // Each term has a register for each position, or one for all of them.
        let mut terms: Vec<Vec<String>> = Vec::new();
        for term in &structure.terms {
            let registers = match term {
                Operation::Load(input) => self.load(input),
                Operation::OpResult => (0..lanes).map(|lane| format!("%result{lane}")).collect(),
                Operation::Constant => {
                    let value = self.new_value();
                    let argument = self.take_argument();
                    emit!(self, "ld.param.b32 {value}, {argument}");
                    vec![value]
                }
                Operation::Apply(name, operands) => {
                    let operands =
                        Vec::from_iter(operands.iter().map(|&operand| &terms[operand][..]));
                    self.apply(&format!("apply_{}", name.to_uppercase()), &operands)
                }
            };
            terms.push(registers);
        }

        emit!(self, "setp.ne.u32 %test, {halted}, 0");
        // That is the `Fault`'s `is_closed`.
        emit!(self, "@%test st.global.u32 [%fault+4], {halted}");
        for &(term, (dtype, bytes)) in &structure.outputs {
            let mut values = terms[term].clone();
            if dtype != "F32" {
                values = self.apply(&format!("to_{dtype}"), &[&values]);
            }
            values.resize(lanes, values[0].clone());
            let base = self.take_argument();
            for (position, values) in self.positions.iter().zip(values.chunks(self.width())) {
                self.find_address(&base, Some(position), bytes);
                let (suffix, operand) = vector(values, bytes);
                emit!(self, "@!%test st.global{suffix} [%address], {operand}");
            }
        }
    }

    fn load(&mut self, input: &Input) -> Vec<String> {
        let (dtype, bytes) = input.dtype;
        let base = self.take_argument();
        let divisors =
            Vec::from_iter((0..input.axes).map(|_| [self.take_argument(), self.take_argument()]));
        let count = if input.innermost_is_kept {
            self.width()
        } else {
            1
        };
        let mut values = Vec::new();
        for &position in self.positions {
            let offset = match (input.axes, input.innermost_is_kept) {
                (0, true) => Some(position),
                (0, false) if values.is_empty() => None,
                (0, false) => break,
                _ => {
                    self.find_offset(position, &divisors, input.innermost_is_kept);
                    Some("%offset")
                }
            };
            self.find_address(&base, offset, bytes);
            let loaded = Vec::from_iter((0..count).map(|_| self.new_value()));
            let (suffix, operand) = vector(&loaded, bytes);
            emit!(self, "ld.global{suffix} {operand}, [%address]");
            values.extend(loaded);
        }
        if dtype == "F32" {
            values
        } else {
            self.apply(&format!("from_{dtype}"), &[&values])
        }
    }

    /// Leaves in `%offset` what `broadcast_source` in `common.cuh` gives.
    fn find_offset(&mut self, position: &str, divisors: &[[String; 2]], mut is_kept: bool) {
        let index = self.index;
        emit!(self, "mov.{index} %rest, {position}");
        emit!(self, "mov.{index} %offset, 0");
        emit!(self, "mov.{index} %stride, 1");
        for [size, magic_and_shift] in divisors {
            emit!(self, "ld.param.{index} %size, {size}");
            if self.structure.is_long {
                emit!(self, "div.u64 %quotient, %rest, %size");
            } else {
                emit!(self, "ld.param.v2.u32 {{%word, %shift}}, {magic_and_shift}");
                emit!(self, "mul.hi.u32 %quotient, %rest, %word");
                emit!(self, "add.u32 %quotient, %quotient, %rest");
                emit!(self, "shr.u32 %quotient, %quotient, %shift");
            }
            if is_kept {
                emit!(self, "mad.lo.{index} %offset, %rest, %stride, %offset");
                emit!(self, "mul.lo.{index} %stride, %stride, %size");
                emit!(self, "mul.lo.{index} %rest, %quotient, %stride");
                emit!(self, "sub.{index} %offset, %offset, %rest");
            }
            emit!(self, "mov.{index} %rest, %quotient");
            is_kept = !is_kept;
        }
        if is_kept {
            emit!(self, "mad.lo.{index} %offset, %rest, %stride, %offset");
        }
    }

    /// Leaves in `%address` that of an element of the tensor at the argument `base`: by default its first.
    fn find_address(&mut self, base: &str, offset: Option<&str>, bytes: usize) {
        emit!(self, "ld.param.u64 %address, {base}");
        emit!(self, "cvta.to.global.u64 %address, %address");
        if let Some(offset) = offset {
            let product = if self.structure.is_long {
                "mul.lo.u64"
            } else {
                "mul.wide.u32"
            };
            emit!(self, "{product} %wide, {offset}, {bytes}");
            emit!(self, "add.u64 %address, %address, %wide");
        }
    }

    /// Copies in a piece of `functions.cu` for each position, or once if its operands are the same at all.
    fn apply(&mut self, name: &str, operands: &[&[String]]) -> Vec<String> {
        let count = operands
            .iter()
            .map(|operand| operand.len())
            .max()
            .unwrap_or(1);
        let results = Vec::from_iter((0..count).map(|_| self.new_value()));
        for (lane, result) in results.iter().enumerate() {
            let operands = Vec::from_iter(
                operands
                    .iter()
                    .map(|operand| &*operand[lane % operand.len()]),
            );
            let lines = committed::piece(name)
                .lines()
                .filter(|line| !line.is_empty());
            let body =
                Vec::from_iter(lines.map(|line| in_registers(line, &operands, result))).join("\n");
            let next = format!("$AFTER_{}", &result[1..]);
            self.text += &format!("{}{next}:\n", inlined(&body, &next));
        }
        results
    }
}

/// A line of a function, with its parameters in the registers `operands`, and what it returns going to `result`.
fn in_registers(line: &str, operands: &[&str], result: &str) -> String {
    let words = Vec::from_iter(
        line.split([' ', '\t', ',', ';'])
            .filter(|word| !word.is_empty()),
    );
    match words[..] {
        [operation, register, parameter] if operation.starts_with("ld.param.") => {
            let number = parameter
                .rsplit('_')
                .next()
                .and_then(|end| end.strip_suffix(']')?.parse::<usize>().ok());
            let operand = operands[number.expect("a parameter's name ends in its number")];
            let operation = if operation.ends_with("16") {
                "cvt.u16.u32"
            } else {
                "mov.b32"
            };
            format!("\t{operation} {register}, {operand};")
        }
        [operation, _, register] if operation.starts_with("st.param.") => {
            format!("\tmov.b32 {result}, {register};")
        }
        _ => line.to_owned(),
    }
}

/// The suffix of a load or a store of `registers`, each an element of `bytes`, and its operand.
fn vector(registers: &[String], bytes: usize) -> (String, String) {
    let bits = 8 * bytes;
    match registers {
        [only] => (format!(".u{bits}"), only.clone()),
        _ => (
            format!(".v4.u{bits}"),
            format!("{{{}}}", registers.join(", ")),
        ),
    }
}
