//! The arithmetic of each elementwise function, a row for each. A function of the engine's table
//! that has no row here fails to compile.

use crate::{
    cpu::{
        Isa,
        simd::{Vector, math},
        slice_at,
    },
    op::{Binary, Function, Unary},
};

// The estimated cycles for a strip, for choosing the number of threads.
pub(super) const ONE_INSTRUCTION: usize = 6;
pub(super) const DIVISION: usize = 35;
const POLYNOMIAL: usize = 80;
const LIBRARY_CALL: usize = 2000;

/// A row has a function, its cost, its `float32` form and, if it keeps integers whole, its `int32`
/// form. The `float32` form is one of these:
///
/// * `vector(f)`, a function of one [`Vector`];
/// * `scalar(f)` or `scalars(f)`, a function of one or two floats;
/// * `inlined()`, which says that the interpreter computes it in its accumulator.
///
/// Integers are carried in `f64`. A result is exact if it fits in `int32`, and outside that range
/// otherwise.
macro_rules! functions {
    ($(
        $kind:ident::$name:ident, $cycles:ident, $form:ident($($float:expr)?)
        $(, |$a:pat_param, $b:pat_param| $integer:expr)?;
    )+) => {
        /// The cost of a unary or a binary function.
        pub(super) fn cycles(function: Function) -> usize {
            match function {
                $(Function::$kind($kind::$name) => $cycles,)+
                Function::Select | Function::Cast(_) | Function::StopGradient => ONE_INSTRUCTION,
            }
        }

        /// Applies a function that needs more registers than the accumulator leaves free.
        ///
        /// # Safety
        /// For a binary function, `operand` must point to as many floats as `values` has.
        pub(super) unsafe fn of_floats(
            isa: Isa,
            function: Function,
            values: &mut [f32],
            operand: *const f32,
        ) {
            match function {
                $(Function::$kind($kind::$name) => {
                    functions!(@float $form($($float)?), isa, function, values, operand)
                })+
                Function::Select | Function::Cast(_) | Function::StopGradient => is_inlined(),
            }
        }

        #[inline(always)]
        fn of_vectors<V: Vector>(function: Function, values: &mut [f32]) {
            match function {
                $(Function::$kind($kind::$name) => {
                    functions!(@vector $form($($float)?), V, values)
                })+
                Function::Select | Function::Cast(_) | Function::StopGradient => is_inlined(),
            }
        }

        /// Writes `function(a, b, c)` of whole numbers into `to`.
        pub(super) fn of_integers(function: Function, [a, b, c]: [&[f64]; 3], to: &mut [f64]) {
            match function {
                $(Function::$kind($kind::$name) => {
                    functions!(@integer a, b, to $(, $a, $b, $integer)?)
                })+
                Function::Select => {
                    for (i, to) in to.iter_mut().enumerate() {
                        *to = if a[i] != 0.0 { b[i] } else { c[i] };
                    }
                }
                Function::Cast(_) | Function::StopGradient => to.copy_from_slice(&a[..to.len()]),
            }
        }
    };

    (@float inlined(), $($unused:tt)*) => { is_inlined() };
    (@float vector($f:expr), $isa:ident, $function:ident, $values:ident, $operand:ident) => {
        on_vectors($isa, $function, $values)
    };
    (@float scalar($f:expr), $isa:ident, $function:ident, $values:ident, $operand:ident) => {
        $values.iter_mut().for_each(|x| *x = $f(*x))
    };
    (@float scalars($f:expr), $isa:ident, $function:ident, $values:ident, $operand:ident) => {{
        // SAFETY: this is a binary function, for which the caller guarantees that many floats.
        let others = unsafe { slice_at($operand, 0, $values.len()) };
        $values.iter_mut().zip(others).for_each(|(x, &y)| *x = $f(*x, y))
    }};

    (@vector vector($f:expr), $V:ident, $values:ident) => { map_in_place!($V, $values, |x| $f(x)) };
    (@vector $($other:tt)*) => { is_inlined() };

    (@integer $a:ident, $b:ident, $to:ident) => { unreachable!("its result is never an integer") };
    (@integer $a:ident, $b:ident, $to:ident, $x:pat_param, $y:pat_param, $result:expr) => {
        for (to, (&$x, &$y)) in $to.iter_mut().zip($a.iter().zip($b)) {
            *to = f64::from($result);
        }
    };
}

functions! {
    Unary::Neg, ONE_INSTRUCTION, inlined(), |a, _| -a;
    Unary::Abs, ONE_INSTRUCTION, inlined(), |a, _| a.abs();
    Unary::Sign, ONE_INSTRUCTION, vector(math::sign), |a, _| (a as i32).signum();
    Unary::Square, ONE_INSTRUCTION, inlined(), |a, _| a * a;
    Unary::Sqrt, DIVISION, inlined();
    Unary::Exp, POLYNOMIAL, vector(math::exp);
    Unary::Log, POLYNOMIAL, vector(math::log);
    Unary::Sin, LIBRARY_CALL, scalar(libm::sinf);
    Unary::Cos, LIBRARY_CALL, scalar(libm::cosf);
    Unary::Erf, POLYNOMIAL, vector(math::erf);
    Unary::Floor, ONE_INSTRUCTION, vector(math::floor), |a, _| a;
    Unary::Round, ONE_INSTRUCTION, vector(math::round), |a, _| a;
    Unary::Relu, ONE_INSTRUCTION, inlined(), |a, _| a.max(0.0);
    Unary::Elu, POLYNOMIAL, vector(math::elu);
    Unary::Selu, POLYNOMIAL, vector(math::selu);
    Unary::Sigmoid, POLYNOMIAL, vector(math::sigmoid);
    Unary::Tanh, POLYNOMIAL, vector(math::tanh);
    Unary::Softplus, POLYNOMIAL, vector(math::softplus);

    Binary::Add, ONE_INSTRUCTION, inlined(), |a, b| a + b;
    Binary::Sub, ONE_INSTRUCTION, inlined(), |a, b| a - b;
    Binary::Mul, ONE_INSTRUCTION, inlined(), |a, b| a * b;
    Binary::Div, DIVISION, inlined();
    Binary::Pow, LIBRARY_CALL, scalars(power), |a, b| integer_power(a, b);
    Binary::Maximum, ONE_INSTRUCTION, inlined(), |a, b| a.max(b);
    Binary::Minimum, ONE_INSTRUCTION, inlined(), |a, b| a.min(b);
    Binary::Equal, ONE_INSTRUCTION, inlined(), |a, b| a == b;
    Binary::NotEqual, ONE_INSTRUCTION, inlined(), |a, b| a != b;
    Binary::Less, ONE_INSTRUCTION, inlined(), |a, b| a < b;
    Binary::LessEqual, ONE_INSTRUCTION, inlined(), |a, b| a <= b;
    Binary::Greater, ONE_INSTRUCTION, inlined(), |a, b| a > b;
    Binary::GreaterEqual, ONE_INSTRUCTION, inlined(), |a, b| a >= b;
}

/// One function for all the `vector` rows, so that each set of instructions has one copy of them.
fn on_vectors(isa: Isa, function: Function, values: &mut [f32]) {
    dispatch!(isa, V => of_vectors::<V>(function, values))
}

fn is_inlined() -> ! {
    unreachable!("this function is computed elsewhere")
}

fn power(base: f32, exponent: f32) -> f32 {
    if exponent == 2.0 {
        base * base
    } else {
        libm::powf(base, exponent)
    }
}

fn integer_power(base: f64, exponent: f64) -> f64 {
    (base as i32)
        .checked_pow(exponent as u32)
        .map_or(f64::INFINITY, f64::from)
}
