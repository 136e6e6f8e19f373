//! The interpreter: it locates or converts the operands of each block, and then executes the
//! instructions a strip at a time.

use core::mem::MaybeUninit;

use super::{BUFFER_FLOATS, MAX_SLOTS, Opcode, Program, STRIP_VECTORS, SlotKind, View, functions};
use crate::{
    cpu::{
        CACHE_LINE_FLOATS, Isa, Operands,
        matmul::prefetch::{L2_FLOATS, Prefetcher, Purpose},
        simd::{Vector, math, prefetch},
        slice_at, slice_at_mut,
    },
    dtype::{DType, Number, for_dtype},
    op::{Binary, Unary},
};

/// How far ahead an epilogue prefetches into L1 what the GEMM has already brought into L2.
const EPILOGUE_PREFETCH_STRIPS: usize = 2;

/// With the interpreter, this fits in a page or two.
const SMALL_BUFFER_FLOATS: usize = BUFFER_FLOATS / 8;

/// Memory on the stack for the slots that are not used in place.
#[repr(align(64))]
struct Buffer<const FLOATS: usize>([MaybeUninit<f32>; FLOATS]);

/// One thread's state for running a program over ranges of its positions.
pub struct Interpreter<'a> {
    pub(super) program: &'a Program,
    isa: Isa,
    strip: usize,
    /// How many positions ahead large inputs are prefetched.
    prefetch_distance: usize,
    pub(super) operands: Operands<'a>,
    buffer: *mut f32,
    pointers: [*mut f32; MAX_SLOTS],
    /// For a slot that holds a repeating row: the offset that it was gathered from, and how much.
    /// Only the program's own slots are set.
    gathered: [MaybeUninit<(isize, usize)>; MAX_SLOTS],
}

impl Interpreter<'_> {
    /// # Safety
    /// `operands` must be valid for the fusion.
    pub(in crate::cpu) unsafe fn with(
        program: &Program,
        isa: Isa,
        operands: Operands,
        mut body: impl FnMut(&mut Interpreter),
    ) {
        // SAFETY: each buffer has the room that the program needs.
        unsafe {
            // Making room on the stack touches each page of it, which takes longer than a short fusion does.
            if program.fast_path.is_some() || program.buffer_len <= SMALL_BUFFER_FLOATS {
                Self::with_buffer::<SMALL_BUFFER_FLOATS>(program, isa, operands, &mut body)
            } else {
                Self::with_buffer::<BUFFER_FLOATS>(program, isa, operands, &mut body)
            }
        }
    }

    /// # Safety
    /// As for [`with`](Self::with), and a program that has no fast path must need at most `FLOATS`.
    #[inline(never)]
    unsafe fn with_buffer<const FLOATS: usize>(
        program: &Program,
        isa: Isa,
        operands: Operands,
        body: &mut dyn FnMut(&mut Interpreter),
    ) {
        let mut buffer = Buffer([MaybeUninit::uninit(); FLOATS]);
        let buffer = buffer.0.as_mut_ptr().cast::<f32>();
        let strip = STRIP_VECTORS * isa.lanes();
        let mut interpreter = Interpreter {
            program,
            isa,
            strip,
            prefetch_distance: program.block,
            operands,
            buffer,
            pointers: [buffer; MAX_SLOTS],
            gathered: [MaybeUninit::uninit(); MAX_SLOTS],
        };
        if program.fast_path.is_some() {
            return body(&mut interpreter);
        }
        interpreter.gathered[..program.slots.len()].fill(MaybeUninit::new((0, 0)));
        for (slot, pointer) in program.slots.iter().zip(&mut interpreter.pointers) {
            // SAFETY: the compiler gave each slot its own area of the buffer, and a scalar input
            // has one element.
            unsafe {
                *pointer = buffer.add(slot.offset);
                let value = match slot.kind {
                    SlotKind::Constant(value) => value,
                    SlotKind::Scalar(input, dtype) => {
                        for_dtype!(dtype, T => (*operands.input::<T>(input)).to_f32())
                    }
                    _ => continue,
                };
                slice_at_mut(*pointer, 0, strip).fill(value);
            }
        }
        body(&mut interpreter);
    }

    /// [`with`](Self::with), for a program that may not be there.
    ///
    /// # Safety
    /// If there is a program, `operands` must be valid for its fusion.
    pub(in crate::cpu) unsafe fn with_optional(
        program: Option<&Program>,
        isa: Isa,
        operands: Operands,
        mut body: impl FnMut(Option<&mut Interpreter>),
    ) {
        if let Some(program) = program {
            // SAFETY: a program is present, and the caller guarantees that `operands` are its
            // operands.
            unsafe {
                Self::with(program, isa, operands, |interpreter| {
                    body(Some(interpreter))
                })
            }
        } else {
            body(None)
        }
    }

    /// Queues the operands of `[rows, columns]` positions from `start`, with rows `width` apart.
    /// Outputs are queued because another core may hold them, and inputs only if they exceed the L2
    /// cache.
    pub(in crate::cpu) fn prefetch_operands(
        &mut self,
        prefetcher: &mut Prefetcher,
        start: usize,
        [rows, columns]: [usize; 2],
        width: usize,
    ) {
        let fits_l2 = self.program.len < L2_FLOATS;
        let fast_path = self.program.fast_path.as_ref();
        let is_private = |output| fast_path.is_some_and(|fast_path| fast_path.is_private(output));
        // In reverse, so that an input which is overwritten is prefetched for writing.
        for slot in self.program.slots.iter().rev() {
            let (base, size, purpose) = match &slot.kind {
                SlotKind::Input(input, view) if view.axes.rank == 1 && !fits_l2 => (
                    self.operands.inputs[*input],
                    view.dtype.size(),
                    Purpose::Reading,
                ),
                SlotKind::Output(output, _) if fits_l2 && is_private(*output) => continue,
                SlotKind::Output(output, dtype) => (
                    self.operands.outputs[*output],
                    dtype.size(),
                    Purpose::Writing,
                ),
                _ => continue,
            };
            prefetcher.add(
                purpose,
                base.wrapping_add(start * size),
                [rows, columns * size],
                width * size,
            );
        }
        self.prefetch_distance = EPILOGUE_PREFETCH_STRIPS * self.strip;
    }

    /// Computes `len` positions from `start`. In an epilogue, `gemm_result` points to the matmul's
    /// or convolution's results for those positions.
    ///
    /// # Safety
    /// The positions must exist, and no other thread may use them. If the fusion reads
    /// `gemm_result`, it must hold `len` floats.
    pub unsafe fn run(&mut self, start: usize, len: usize, gemm_result: *const f32) {
        // SAFETY: the one row is exactly the range that the caller guarantees.
        unsafe { self.run_rows(start, [1, len], len, gemm_result) }
    }

    /// [`run`](Self::run) for `[rows, columns]` positions from `start`, with rows `width` apart.
    /// The rows of `gemm_result` are contiguous.
    ///
    /// # Safety
    /// The positions of every row must exist, and no other thread may use them. If the fusion
    /// reads `gemm_result`, it must hold `rows * columns` floats.
    pub unsafe fn run_rows(
        &mut self,
        start: usize,
        [rows, columns]: [usize; 2],
        width: usize,
        gemm_result: *const f32,
    ) {
        let isa = self.isa;
        let operands = self.operands;
        let (rows, len) = if columns == width {
            (1, rows * columns)
        } else {
            (rows, columns)
        };
        let lines = (0..rows).map(|row| (start + row * width, gemm_result.wrapping_add(row * len)));
        // SAFETY: each row is a range that the caller guarantees, with its own part of
        // `gemm_result`, and `with` was given the program's operands.
        unsafe {
            if let Some(fast_path) = &self.program.fast_path {
                dispatch!(isa, V => for (start, gemm_result) in lines {
                    fast_path.run::<V>(operands, start, len, gemm_result);
                })
            } else {
                dispatch!(isa, V => for (start, gemm_result) in lines {
                    self.run_blocks::<V>(start, len, gemm_result);
                })
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn run_blocks<V: Vector>(&mut self, start: usize, len: usize, gemm_result: *const f32) {
        let mut done = 0;
        while done < len {
            // Whole strips are used in place. A final partial strip is copied through the buffer.
            let rest = (len - done).min(self.program.block);
            let count = if rest < self.strip {
                rest
            } else {
                rest - rest % (STRIP_VECTORS * V::LANES)
            };
            // SAFETY: the block is inside the caller's range, and `bind_block` points every slot at
            // whole strips.
            unsafe {
                let needs_write_back =
                    self.bind_block(start + done, count, gemm_result.wrapping_add(done));
                self.execute::<V>(count);
                if needs_write_back {
                    self.write_back(start + done, count);
                }
            }
            done += count;
        }
    }

    /// Points each stream's slot at `count` positions from `start`. Returns whether any output goes
    /// to the buffer, and so needs [`write_back`](Self::write_back).
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `count` must be at most a block.
    #[inline(always)]
    unsafe fn bind_block(&mut self, start: usize, count: usize, gemm_result: *const f32) -> bool {
        let whole = count >= self.strip;
        let mut needs_write_back = false;
        for (index, slot) in self.program.slots.iter().enumerate() {
            // SAFETY: the positions exist in every operand, and a stream's area of the buffer holds
            // a block.
            unsafe {
                let area = self.buffer.add(slot.offset);
                self.pointers[index] = match &slot.kind {
                    SlotKind::Temporary | SlotKind::Constant(_) | SlotKind::Scalar(..) => continue,
                    SlotKind::GemmResult if whole => gemm_result.cast_mut(),
                    SlotKind::GemmResult => {
                        slice_at_mut(area, 0, self.strip).fill(0.0);
                        area.copy_from_nonoverlapping(gemm_result, count);
                        area
                    }
                    SlotKind::Output(output, DType::F32) if whole => {
                        self.operands.output::<f32>(*output).add(start)
                    }
                    SlotKind::Output(..) => {
                        needs_write_back = true;
                        area
                    }
                    SlotKind::Input(
                        input,
                        View {
                            dtype: DType::F32,
                            axes,
                        },
                    ) if whole && axes.rank == 1 => {
                        self.operands.input::<f32>(*input).add(start).cast_mut()
                    }
                    SlotKind::Input(input, view) => self.gather(index, *input, view, start, count),
                };
            }
        }
        needs_write_back
    }

    /// Locates an input that is broadcast, is not `float32`, or is shorter than a strip, copying it
    /// to the buffer if need be.
    ///
    /// # Safety
    /// The positions must exist, `count` must be at most a block, and `slot` must be the one that
    /// reads `input` through `view`.
    #[inline(always)]
    unsafe fn gather(
        &mut self,
        slot: usize,
        input: usize,
        view: &View,
        start: usize,
        count: usize,
    ) -> *mut f32 {
        let axes = &view.axes;
        let mut odometer = view.axes.at(start);
        // SAFETY: the positions exist in the input, the slot's area of the buffer holds a
        // block, and the slot is the program's.
        unsafe {
            if view.dtype == DType::F32
                && axes.strides[0] == 1
                && (self.strip..=odometer.run()).contains(&count)
            {
                return self
                    .operands
                    .input::<f32>(input)
                    .offset(odometer.offset)
                    .cast_mut();
            }
            // A repeating row, such as a bias, is often still in the buffer from the previous
            // block.
            let area = self.buffer.add(self.program.slots[slot].offset);
            let repeats = axes.rank > 1
                && axes.strides[1] == 0
                && count <= (axes.sizes[1] - odometer.index[1]) * axes.sizes[0] - odometer.index[0];
            let (offset, known) = self.gathered[slot].assume_init();
            if !(repeats && offset == odometer.offset && count <= known) {
                self.gathered[slot].write((odometer.offset, if repeats { count } else { 0 }));
                if count < self.strip {
                    slice_at_mut(area, 0, self.strip).fill(0.0);
                }
                for_dtype!(view.dtype, T => odometer.gather(
                    self.operands.input::<T>(input),
                    slice_at_mut(area, 0, count),
                    Number::to_f32,
                ));
            }
            area
        }
    }

    /// Converts the outputs that were computed in the buffer, and writes them to their tensors.
    ///
    /// # Safety
    /// `bind_block` and `execute` must just have been called for these positions.
    #[inline(always)]
    unsafe fn write_back(&self, start: usize, count: usize) {
        for (slot, &pointer) in self.program.slots.iter().zip(&self.pointers) {
            if let SlotKind::Output(output, dtype) = slot.kind
                && pointer == self.buffer.wrapping_add(slot.offset)
            {
                // SAFETY: `execute` has just written `count` floats to this slot's area.
                let values = unsafe { slice_at(pointer, 0, count) };
                let base = self.operands.outputs[output];
                for_dtype!(dtype, T => {
                    // SAFETY: the positions exist in the output, and only this thread has them.
                    let to = unsafe { slice_at_mut(base.cast::<T>(), start, count) };
                    to.iter_mut()
                        .zip(values)
                        .for_each(|(to, &value)| *to = Number::from_f32(value));
                });
            }
        }
    }

    /// # Safety
    /// Every stream's slot must point to `count` floats, rounded up to whole strips, and every
    /// other slot to one strip.
    #[inline(always)]
    unsafe fn execute<V: Vector>(&self, count: usize) {
        let program = self.program;
        let isa = self.isa;
        let pointers = &self.pointers;
        let zero = V::splat(0.0);
        let one = V::splat(1.0);
        for position in (0..count).step_by(STRIP_VECTORS * V::LANES) {
            for &slot in &program.prefetched {
                let next = pointers[usize::from(slot) % MAX_SLOTS]
                    .wrapping_add(position + self.prefetch_distance);
                (0..STRIP_VECTORS * V::LANES)
                    .step_by(CACHE_LINE_FLOATS)
                    .for_each(|line| prefetch(next.wrapping_add(line)));
            }
            let mut accumulator = [zero; STRIP_VECTORS];
            for instruction in &program.instructions {
                macro_rules! slot {
                    ($which:literal) => {
                        pointers[usize::from(instruction.slots[$which]) % MAX_SLOTS]
                            .add(position & instruction.streams[$which] as usize)
                    };
                }
                // Written out for each vector, so that the accumulator stays in registers.
                macro_rules! each {
                    (|$x:pat_param $(, $operand:ident @ $which:tt)*| $body:expr) => {
                        each!(@ [0 1 2 3 4 5 6 7] [$($operand $which)*] $x, $body)
                    };
                    (@ [$($i:literal)+] $operands:tt $x:pat_param, $body:expr) => {{
                        each!(@find $operands);
                        $(if let Some(vector) = accumulator.get_mut($i) {
                            each!(@load $i $operands);
                            let $x = *vector;
                            *vector = $body;
                        })+
                    }};
                    (@find [$($operand:ident $which:tt)*]) => { $(let $operand = slot!($which);)* };
                    (@load $i:literal [$($operand:ident $which:tt)*]) => {
                        $(let $operand = V::load($operand.add($i * V::LANES));)*
                    };
                }
                // SAFETY: `position` starts a strip below `count`, and the caller guarantees a
                // whole strip there in every stream. Other slots mask the position to zero.
                unsafe {
                    match instruction.opcode {
                        Opcode::Load => each!(|_, a @ 0| a),
                        Opcode::Store => {
                            let to = slot!(0);
                            for i in 0..STRIP_VECTORS {
                                accumulator[i].store(to.add(i * V::LANES));
                            }
                        }
                        Opcode::Add => each!(|x, a @ 0| x + a),
                        Opcode::Mul => each!(|x, a @ 0| x * a),
                        Opcode::Sub => each!(|x, a @ 0| x - a),
                        Opcode::SubFrom => each!(|x, a @ 0| a - x),
                        Opcode::Div => each!(|x, a @ 0| x / a),
                        Opcode::DivInto => each!(|x, a @ 0| a / x),
                        Opcode::MovingAverage => each!(|x, a @ 0, b @ 1| (x - a) * b + a),
                        Opcode::DivBySqrt => each!(|x, a @ 0, b @ 1| b / (x.sqrt() + a)),
                        Opcode::Select => each!(|x, a @ 0, b @ 1| x.equal(zero).select(b, a)),
                        Opcode::Unary(Unary::Neg) => each!(|x| math::neg(x)),
                        Opcode::Unary(Unary::Abs) => each!(|x| math::abs(x)),
                        Opcode::Unary(Unary::Square) => each!(|x| x * x),
                        Opcode::Unary(Unary::Sqrt) => each!(|x| x.sqrt()),
                        Opcode::Unary(Unary::Relu) => each!(|x| x.at_least(zero)),
                        Opcode::Binary(Binary::Maximum) => each!(|x, a @ 0| math::maximum(x, a)),
                        Opcode::Binary(Binary::Minimum) => each!(|x, a @ 0| math::minimum(x, a)),
                        Opcode::Binary(Binary::Equal) => each!(|x, a @ 0| math::flag(x.equal(a))),
                        Opcode::Binary(Binary::NotEqual) => {
                            each!(|x, a @ 0| x.equal(a).select(zero, one))
                        }
                        Opcode::Binary(Binary::Less) => each!(|x, a @ 0| math::flag(x.less(a))),
                        Opcode::Binary(Binary::LessEqual) => {
                            each!(|x, a @ 0| math::flag(x.less_equal(a)))
                        }
                        Opcode::Binary(Binary::Greater) => each!(|x, a @ 0| math::flag(a.less(x))),
                        Opcode::Binary(Binary::GreaterEqual) => {
                            each!(|x, a @ 0| math::flag(a.less_equal(x)))
                        }
                        // The table of functions has a row for each of the rest.
                        Opcode::Unary(_) | Opcode::Binary(_) => {
                            // A copy, because taking the accumulator's address would keep it in
                            // memory throughout.
                            let mut values = accumulator;
                            let live = (count - position).min(STRIP_VECTORS * V::LANES);
                            let floats = slice_at_mut(values.as_mut_ptr().cast(), 0, live);
                            functions::of_floats(
                                isa,
                                instruction.opcode.function(),
                                floats,
                                slot!(0),
                            );
                            accumulator = values;
                        }
                    }
                }
            }
        }
    }
}
