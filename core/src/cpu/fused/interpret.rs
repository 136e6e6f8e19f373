//! Running a compiled formula: finding each block's operands, and the accumulator machine itself.

use core::mem::MaybeUninit;

use super::{Code, DEPTH, Kind, MAX_SLOTS, Program, STORE, View};
use crate::{Binary, DType, Unary, cpu::{Isa, Operands, matmul::prefetch::{Ahead, FAR, Purpose}, part, part_mut, simd::{Vector, math, prefetch}}, dtype::{Number, for_dtype}};

#[repr(align(64))]
struct Store([MaybeUninit<f32>; STORE]);

/// One thread's use of a program, over any ranges of its positions.
pub struct Session<'a> {
    program: &'a Program,
    isa: Isa,
    strip: usize,
    /// How many positions ahead it fetches its large inputs.
    lead: usize,
    at: Operands<'a>,
    store: *mut f32,
    pointers: [*mut f32; MAX_SLOTS],
    /// For a slot that holds a repeating row: the offset that it was gathered from, and how much.
    gathered: [(isize, usize); MAX_SLOTS],
}

impl Session<'_> {
    /// # Safety
    /// `at` holds the formula's operands.
    #[inline(never)]
    pub(in crate::cpu) unsafe fn with(
        program: &Program,
        isa: Isa,
        at: Operands,
        body: impl FnOnce(&mut Session),
    ) {
        let mut store = Store([MaybeUninit::uninit(); STORE]);
        let (store, strip) = (store.0.as_mut_ptr().cast::<f32>(), DEPTH * isa.lanes());
        let mut session = Session {
            program,
            isa,
            strip,
            lead: program.block,
            at,
            store,
            pointers: [store; MAX_SLOTS],
            gathered: [(0, 0); MAX_SLOTS],
        };
        for (slot, pointer) in program.slots.iter().zip(&mut session.pointers) {
            // SAFETY: the compiler gave each slot its own room in the store, and a scalar has one element.
            unsafe {
                *pointer = store.add(slot.offset);
                let value = match slot.kind {
                    Kind::Constant(value) => value,
                    Kind::Scalar(input, dtype) => for_dtype!(dtype, T => (*at.input::<T>(input)).to_f32()),
                    _ => continue,
                };
                part_mut(*pointer, 0, strip).fill(value);
            }
        }
        body(&mut session);
    }

    /// [`with`](Self::with), for a program that may not be there.
    ///
    /// # Safety
    /// As for [`with`](Self::with).
    pub(in crate::cpu) unsafe fn with_any(
        program: Option<&Program>,
        isa: Isa,
        at: Operands,
        body: impl FnOnce(Option<&mut Session>),
    ) {
        match program {
            // SAFETY: the caller's promise.
            Some(program) => unsafe { Self::with(program, isa, at, |session| body(Some(session))) },
            None => body(None),
        }
    }

    /// Has `ahead` fetch its operands for `[rows, columns]` from `start`, in lines of `width`: all that
    /// are large, or else the outputs, which another core may have read.
    pub(in crate::cpu) fn fetch_with(
        &mut self,
        ahead: &mut Ahead,
        start: usize,
        [rows, columns]: [usize; 2],
        width: usize,
    ) {
        let (is_near, shortcut) = (self.program.len < FAR, self.program.shortcut.as_ref());
        let is_private = |output| shortcut.is_some_and(|shortcut| shortcut.is_private(output));
        // Backwards, so that an input which is overwritten is fetched as the output that it is.
        for slot in self.program.slots.iter().rev() {
            let (base, size, purpose) = match &slot.kind {
                Kind::Input(input, view) if view.axes.rank == 1 && !is_near => {
                    (self.at.inputs[*input], view.dtype.size(), Purpose::Reading)
                }
                Kind::Output(output, _) if is_near && is_private(*output) => continue,
                Kind::Output(output, dtype) => (self.at.outputs[*output], dtype.size(), Purpose::Writing),
                _ => continue,
            };
            ahead.add(purpose, base.wrapping_add(start * size), [rows, columns * size], width * size);
        }
        self.lead = 2 * self.strip;
    }

    /// Computes `len` positions from `start`. `product` holds the fused call's result for just those.
    ///
    /// # Safety
    /// The positions exist, and no other thread uses them.
    pub unsafe fn run(&mut self, start: usize, len: usize, product: *const f32) {
        // SAFETY: the caller's promise.
        unsafe { self.run_rows(start, [1, len], len, product) }
    }

    /// [`run`](Self::run) for `[rows, columns]` from `start`, in lines of `width`. `product` has no gaps.
    ///
    /// # Safety
    /// As for [`run`](Self::run), for each line.
    pub unsafe fn run_rows(
        &mut self,
        start: usize,
        [rows, columns]: [usize; 2],
        width: usize,
        product: *const f32,
    ) {
        let (isa, at) = (self.isa, self.at);
        let (rows, len) = if columns == width { (1, rows * columns) } else { (rows, columns) };
        let lines = (0..rows).map(|row| (start + row * width, product.wrapping_add(row * len)));
        // SAFETY: the caller's promise.
        unsafe {
            match &self.program.shortcut {
                Some(shortcut) => dispatch!(isa, V => for (start, product) in lines {
                    shortcut.run::<V>(at, start, len, product);
                }),
                None => dispatch!(isa, V => for (start, product) in lines {
                    self.run_blocks::<V>(start, len, product);
                }),
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn run_blocks<V: Vector>(&mut self, start: usize, len: usize, product: *const f32) {
        let mut done = 0;
        while done < len {
            // Whole strips are used where they lie. The last part of one goes through the store.
            let rest = (len - done).min(self.program.block);
            let count = if rest < self.strip { rest } else { rest - rest % (DEPTH * V::LANES) };
            // SAFETY: the block is inside the caller's range, and `open` points every slot at whole strips.
            unsafe {
                let needs_closing = self.open(start + done, count, product.wrapping_add(done));
                self.execute::<V>(count);
                if needs_closing {
                    self.close(start + done, count);
                }
            }
            done += count;
        }
    }

    /// Points each stream at `count` positions from `start`. Says whether any output goes to the store.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `count` is at most a block.
    #[inline(always)]
    unsafe fn open(&mut self, start: usize, count: usize, product: *const f32) -> bool {
        let (whole, mut needs_closing) = (count >= self.strip, false);
        for (index, slot) in self.program.slots.iter().enumerate() {
            // SAFETY: the positions exist in every operand, and a stream's room holds a block.
            unsafe {
                let room = self.store.add(slot.offset);
                self.pointers[index] = match &slot.kind {
                    Kind::Temporary | Kind::Constant(_) | Kind::Scalar(..) => continue,
                    Kind::Product if whole => product.cast_mut(),
                    Kind::Product => {
                        part_mut(room, 0, self.strip).fill(0.0);
                        room.copy_from_nonoverlapping(product, count);
                        room
                    }
                    Kind::Output(output, DType::F32) if whole => self.at.output::<f32>(*output).add(start),
                    Kind::Output(..) => {
                        needs_closing = true;
                        room
                    }
                    Kind::Input(input, View { dtype: DType::F32, axes }) if whole && axes.rank == 1 => {
                        self.at.input::<f32>(*input).add(start).cast_mut()
                    }
                    Kind::Input(input, view) => self.gather(index, *input, view, start, count),
                };
            }
        }
        needs_closing
    }

    /// An input that is broadcast, of another type, or short of a strip.
    ///
    /// # Safety
    /// The positions exist, `count` is at most a block, and `slot` is the one that reads `input` through `view`.
    #[inline(always)]
    unsafe fn gather(
        &mut self,
        slot: usize,
        input: usize,
        view: &View,
        start: usize,
        count: usize,
    ) -> *mut f32 {
        let (axes, mut odometer) = (&view.axes, view.axes.at(start));
        // SAFETY: the positions exist in the input, and the slot's room holds a block.
        unsafe {
            if view.dtype == DType::F32
                && axes.strides[0] == 1
                && (self.strip..=odometer.run()).contains(&count)
            {
                return self.at.input::<f32>(input).offset(odometer.offset).cast_mut();
            }
            // A row that repeats, such as a bias, is often just what the last block needed.
            let room = self.store.add(self.program.slots[slot].offset);
            let repeats = axes.rank > 1
                && axes.strides[1] == 0
                && count <= (axes.sizes[1] - odometer.index[1]) * axes.sizes[0] - odometer.index[0];
            let (offset, known) = self.gathered[slot];
            if !(repeats && offset == odometer.offset && count <= known) {
                self.gathered[slot] = (odometer.offset, if repeats { count } else { 0 });
                if count < self.strip {
                    part_mut(room, 0, self.strip).fill(0.0);
                }
                for_dtype!(view.dtype, T => odometer.gather(self.at.input::<T>(input), part_mut(room, 0, count), Number::to_f32));
            }
            room
        }
    }

    /// Converts and writes the outputs that went to the store.
    ///
    /// # Safety
    /// These positions have just been opened and computed.
    #[inline(always)]
    unsafe fn close(&self, start: usize, count: usize) {
        for (slot, &pointer) in self.program.slots.iter().zip(&self.pointers) {
            if let Kind::Output(output, dtype) = slot.kind
                && pointer == self.store.wrapping_add(slot.offset)
            {
                // SAFETY: the positions exist in the output, and the machine has just filled the room.
                let (values, base) = unsafe { (part(pointer, 0, count), self.at.outputs[output]) };
                for_dtype!(dtype, T => {
                    // SAFETY: as above.
                    let to = unsafe { part_mut(base.cast::<T>(), start, count) };
                    to.iter_mut().zip(values).for_each(|(to, &value)| *to = Number::from_f32(value));
                });
            }
        }
    }

    /// # Safety
    /// Every stream has `count` floats, rounded up to whole strips, and every other slot has one strip.
    #[inline(always)]
    unsafe fn execute<V: Vector>(&self, count: usize) {
        let (program, isa, pointers) = (self.program, self.isa, &self.pointers);
        let (zero, one) = (V::splat(0.0), V::splat(1.0));
        for position in (0..count).step_by(DEPTH * V::LANES) {
            for &slot in &program.fetched {
                let next = pointers[usize::from(slot) % MAX_SLOTS].wrapping_add(position + self.lead);
                (0..DEPTH * V::LANES).step_by(16).for_each(|line| prefetch(next.wrapping_add(line)));
            }
            let mut accumulator = [zero; DEPTH];
            for instruction in &program.instructions {
                macro_rules! slot {
                    ($which:literal) => {
                        pointers[usize::from(instruction.slots[$which]) % MAX_SLOTS]
                            .add(position & instruction.streams[$which] as usize)
                    };
                }
                // Written out eight times, so that the accumulator stays in registers.
                macro_rules! each {
                    (|$x:pat_param $(, $operand:ident @ $which:tt)*| $body:expr) => {
                        each!(@ [0 1 2 3 4 5 6 7] [$($operand $which)*] $x, $body)
                    };
                    (@ [$($i:literal)+] $operands:tt $x:pat_param, $body:expr) => {{
                        each!(@find $operands);
                        $(accumulator[$i] = {
                            each!(@load $i $operands);
                            let $x = accumulator[$i];
                            $body
                        };)+
                    }};
                    (@find [$($operand:ident $which:tt)*]) => { $(let $operand = slot!($which);)* };
                    (@load $i:literal [$($operand:ident $which:tt)*]) => { $(let $operand = V::load($operand.add($i * V::LANES));)* };
                }
                // SAFETY: the caller's promise.
                unsafe {
                    match instruction.code {
                        Code::Load => each!(|_, a @ 0| a),
                        Code::Store => {
                            let to = slot!(0);
                            for i in 0..DEPTH {
                                accumulator[i].store(to.add(i * V::LANES));
                            }
                        }
                        Code::Add => each!(|x, a @ 0| x + a),
                        Code::Mul => each!(|x, a @ 0| x * a),
                        Code::Sub => each!(|x, a @ 0| x - a),
                        Code::SubFrom => each!(|x, a @ 0| a - x),
                        Code::Div => each!(|x, a @ 0| x / a),
                        Code::DivInto => each!(|x, a @ 0| a / x),
                        Code::Blend => each!(|x, a @ 0, b @ 1| (x - a) * b + a),
                        Code::OverRoot => each!(|x, a @ 0, b @ 1| b / (x.sqrt() + a)),
                        Code::Select => each!(|x, a @ 0, b @ 1| x.equal(zero).select(b, a)),
                        Code::Unary(Unary::Neg) => each!(|x| math::neg(x)),
                        Code::Unary(Unary::Abs) => each!(|x| math::abs(x)),
                        Code::Unary(Unary::Square) => each!(|x| x * x),
                        Code::Unary(Unary::Sqrt) => each!(|x| x.sqrt()),
                        Code::Unary(Unary::Relu) => each!(|x| x.at_least(zero)),
                        Code::Binary(Binary::Maximum) => each!(|x, a @ 0| math::maximum(x, a)),
                        Code::Binary(Binary::Minimum) => each!(|x, a @ 0| math::minimum(x, a)),
                        Code::Binary(Binary::Equal) => each!(|x, a @ 0| math::flag(x.equal(a))),
                        Code::Binary(Binary::NotEqual) => each!(|x, a @ 0| x.equal(a).select(zero, one)),
                        Code::Binary(Binary::Less) => each!(|x, a @ 0| math::flag(x.less(a))),
                        Code::Binary(Binary::LessEqual) => each!(|x, a @ 0| math::flag(x.less_equal(a))),
                        Code::Binary(Binary::Greater) => each!(|x, a @ 0| math::flag(a.less(x))),
                        Code::Binary(Binary::GreaterEqual) => each!(|x, a @ 0| math::flag(a.less_equal(x))),
                        code @ (Code::Unary(_) | Code::Binary(_)) => {
                            // A copy, because taking the accumulator's address would keep it in memory throughout.
                            let mut values = accumulator;
                            let live = (count - position).min(DEPTH * V::LANES);
                            long_function(isa, code, part_mut(values.as_mut_ptr().cast(), 0, live), slot!(0));
                            accumulator = values;
                        }
                    }
                }
            }
        }
    }
}

/// The functions that need more registers than the accumulator leaves.
///
/// # Safety
/// For a power, `operand` has as many floats as `values`.
unsafe fn long_function(isa: Isa, code: Code, values: &mut [f32], operand: *const f32) {
    let mut each = |function: fn(f32) -> f32| values.iter_mut().for_each(|value| *value = function(*value));
    match code {
        Code::Unary(Unary::Sin) => each(libm::sinf),
        Code::Unary(Unary::Cos) => each(libm::cosf),
        Code::Unary(function) => dispatch!(isa, V => vector_function::<V>(function, values)),
        _ => {
            // SAFETY: the caller's promise.
            let powers = unsafe { part(operand, 0, values.len()) };
            for (x, &power) in values.iter_mut().zip(powers) {
                *x = if power == 2.0 { *x * *x } else { libm::powf(*x, power) };
            }
        }
    }
}

#[inline(always)]
fn vector_function<V: Vector>(function: Unary, values: &mut [f32]) {
    match function {
        Unary::Sign => map_in_place!(V, values, |x| math::sign(x)),
        Unary::Floor => map_in_place!(V, values, |x| math::floor(x)),
        Unary::Round => map_in_place!(V, values, |x| math::round(x)),
        Unary::Exp => map_in_place!(V, values, |x| math::exp(x)),
        Unary::Erf => map_in_place!(V, values, |x| math::erf(x)),
        Unary::Log => map_in_place!(V, values, |x| math::log(x)),
        Unary::Elu => map_in_place!(V, values, |x| math::elu(x)),
        Unary::Selu => map_in_place!(V, values, |x| math::selu(x)),
        Unary::Sigmoid => map_in_place!(V, values, |x| math::sigmoid(x)),
        Unary::Tanh => map_in_place!(V, values, |x| math::tanh(x)),
        Unary::Softplus => map_in_place!(V, values, |x| math::softplus(x)),
        short => unreachable!("{short:?} is done in the accumulator"),
    }
}
