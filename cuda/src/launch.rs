//! A kernel launch as plain data: its kernel, its size, and the bytes of its one argument.

use std::ops::Range;

use nnscript_engine::DType;

use crate::ptx::Kernel;

/// CUDA's limit.
pub const MAX_ARGUMENT_BYTES: usize = 4096;

/// What an address is relative to. It is known only when the launch is made.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Null,
    Input(usize),
    Output(usize),
    Scratch,
    /// The record in which kernels report a fault.
    Fault,
    /// The same record for a kernel of a plan, which stores nothing once it shows a fault.
    Halted,
}

impl Place {
    pub fn plus(self, bytes: usize) -> Pointer {
        Pointer { place: self, bytes }
    }
}

#[derive(Clone, Copy)]
pub struct Pointer {
    pub place: Place,
    pub bytes: usize,
}

pub struct Launch {
    pub kernel: Kernel,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub arguments: Arguments,
}

impl Launch {
    /// Whether one block could do all of it in about the time that a launch takes.
    pub fn is_small(&self) -> bool {
        const MAX_BLOCKS: u32 = 2;
        // The others may spend a long time in few blocks.
        const QUICK_KERNELS: [&str; 12] = [
            "fusion",
            "integers",
            "one_hot",
            "pad",
            "random_numbers",
            "rearrange",
            "reduce_extreme",
            "reduce_moments",
            "reduce_sum",
            "softmax",
            "take",
            "transpose",
        ];
        self.blocks <= MAX_BLOCKS && QUICK_KERNELS.contains(&self.kernel.name())
    }
}

/// A launch with its addresses filled in.
#[derive(Clone)]
pub struct Bound {
    pub kernel: Kernel,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub argument: Vec<u8>,
    pub may_fault: bool,
    /// Whether it may be merged with others.
    pub is_small: bool,
    /// The addresses that it may read, and those that it may also write.
    pub reads: Vec<Range<u64>>,
    pub writes: Vec<Range<u64>>,
}

/// A C structure, written field by field.
#[derive(Clone, Default)]
pub struct Arguments {
    pub bytes: Vec<u8>,
    /// Where in the bytes an address goes.
    pub pointers: Vec<(usize, Pointer)>,
}

impl Arguments {
    pub fn push(&mut self, field: impl Field) {
        field.write(self);
    }

    /// The structure's size.
    pub fn size(&self) -> usize {
        self.bytes.len().next_multiple_of(8)
    }

    fn append(&mut self, bytes: &[u8], alignment: usize) {
        let start = self.bytes.len().next_multiple_of(alignment);
        self.bytes.resize(start, 0);
        self.bytes.extend(bytes);
    }
}

/// [`Arguments`] with these fields.
macro_rules! fields {
    ($($field:expr),* $(,)?) => {{
        let mut arguments = $crate::launch::Arguments::default();
        $(arguments.push($field);)*
        arguments
    }};
}

/// A Rust value with a counterpart in the kernels. A `usize` is a `u64`, and a `bool` a `u32`.
pub trait Field {
    fn write(self, to: &mut Arguments);
}

macro_rules! numbers {
    ($($type:ty as $counterpart:ty),+) => {$(
        impl Field for $type {
            fn write(self, to: &mut Arguments) {
                to.append(&(self as $counterpart).to_le_bytes(), size_of::<$counterpart>());
            }
        }
    )+};
}

numbers!(
    u8 as u8,
    u16 as u16,
    u32 as u32,
    i32 as i32,
    f32 as f32,
    u64 as u64,
    usize as u64,
    isize as i64,
    bool as u32
);

impl Field for DType {
    fn write(self, to: &mut Arguments) {
        to.push(u32::from(dtype_code(self)));
    }
}

/// The kernels' `DType`.
pub fn dtype_code(dtype: DType) -> u8 {
    match dtype {
        DType::Bool => 0,
        DType::U8 => 1,
        DType::I32 => 2,
        DType::F16 => 3,
        DType::BF16 => 4,
        DType::F32 => 5,
        other => unreachable!("this version of the core has no {other}"),
    }
}

impl Field for Pointer {
    fn write(self, to: &mut Arguments) {
        to.push(0u64);
        to.pointers.push((to.bytes.len() - 8, self));
    }
}

impl Field for Place {
    fn write(self, to: &mut Arguments) {
        to.push(self.plus(0));
    }
}

/// A structure within a structure. All of them are aligned to eight bytes.
impl Field for Arguments {
    fn write(self, to: &mut Arguments) {
        to.append(&self.bytes, 8);
        let start = to.bytes.len() - self.bytes.len();
        to.pointers.extend(
            self.pointers
                .iter()
                .map(|&(at, pointer)| (start + at, pointer)),
        );
        to.bytes.resize(start + self.size(), 0);
    }
}

/// The kernels' `Divisor`: for `n` below 2^31, `n / value` is `(n * magic / 2^32 + n) >> shift`.
#[derive(Clone, Copy)]
pub struct Divisor(pub usize);

impl Divisor {
    fn magic_and_shift(self) -> (u32, u32) {
        // From 2^31 on, every such quotient is zero.
        let value = (self.0 as u64).clamp(1, 1 << 31);
        let power = value.next_power_of_two();
        ((((power - value) << 32) / value + 1) as u32, power.ilog2())
    }
}

impl Field for Divisor {
    fn write(self, to: &mut Arguments) {
        let (magic, shift) = self.magic_and_shift();
        to.push(fields![self.0.max(1), magic, shift]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_divides_exactly_up_to_its_limit() {
        const LIMIT: u64 = 1 << 31;
        let near_powers =
            (1..40).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        for value in (1..2000).chain(near_powers) {
            let (magic, shift) = Divisor(value as usize).magic_and_shift();
            let last = (LIMIT - 1) / value * value;
            for n in [0, value - 1, value, last.saturating_sub(1), last, LIMIT - 1]
                .into_iter()
                .filter(|&n| n < LIMIT)
            {
                let quotient = (((n * u64::from(magic)) >> 32) as u32 + n as u32) >> shift;
                assert_eq!(u64::from(quotient), n / value, "{n} / {value}");
            }
        }
    }
}
