//! The table of elementwise functions. A row gives a function its variant, its stored name, its
//! result type, its gradient and its method on [`Tensor`]. Each back end then needs one line of
//! arithmetic.

use core::f64::consts::FRAC_2_SQRT_PI;

use super::ResultType::{self, AtLeastInt32, Bool, Float, Power, Same};
use crate::{
    error::Result,
    tensor::{Operand, Tensor, binary, unary},
};

/// The factor on the whole of SELU.
pub const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
/// The factor on SELU's negative part.
pub const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;

/// From the input `x`, the output `y` and the output's gradient `g`, the input's gradient.
pub(super) type UnaryGradient = fn(x: &Tensor, y: &Tensor, g: &Tensor) -> Result<Tensor>;

/// From the operands `a` and `b`, the output `y` and the output's gradient `g`, one operand's
/// gradient.
pub(super) type BinaryGradient =
    fn(a: &Operand, b: &Operand, y: &Tensor, g: &Tensor) -> Result<Tensor>;

macro_rules! table {
    (
        #[doc = $doc:literal] $type:ident, $gradient_type:ty;
        $(
            #[doc = $row_doc:literal]
            $variant:ident $name:ident -> $result:ident, $gradient:expr;
        )+
    ) => {
        #[doc = $doc]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type {
            $(#[doc = $row_doc] $variant,)+
        }

        impl $type {
            /// Every one, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// What files and the method of [`Tensor`] call it.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($name),)+
                }
            }

            /// What it computes, in a line.
            pub fn description(self) -> &'static str {
                [$($row_doc),+][self as usize].trim_ascii()
            }

            pub(super) const fn result_type(self) -> ResultType {
                match self {
                    $(Self::$variant => $result,)+
                }
            }

            /// `None` where it is zero.
            pub(super) fn gradient(self) -> Option<$gradient_type> {
                match self {
                    $(Self::$variant => $gradient,)+
                }
            }
        }

        impl Tensor {
            $(table!(@method $type $variant $name $row_doc);)+
        }
    };
    (@method Unary $variant:ident $name:ident $doc:literal) => {
        #[doc = $doc]
        pub fn $name(&self) -> Result<Self> {
            unary(Unary::$variant, self)
        }
    };
    (@method Binary $variant:ident $name:ident $doc:literal) => {
        #[doc = $doc]
        pub fn $name(&self, other: impl Into<Operand>) -> Result<Self> {
            binary(self.engine(), Binary::$variant, self, other)
        }
    };
}

// Activations take their gradient from `y` where they can, so that `x` need not be kept.
table! {
    /// A function of one tensor.
    Unary, UnaryGradient;

    /// The negative.
    Neg neg -> AtLeastInt32, Some(|_, _, g| g.neg());
    /// The distance from zero.
    Abs abs -> Same, Some(|x, _, g| g * x.sign()?);
    /// -1, 0 or 1.
    Sign sign -> Same, None;
    /// Each element times itself.
    Square square -> AtLeastInt32, Some(|x, _, g| g * x.mul(2.0)?);
    /// The square root.
    Sqrt sqrt -> Float, Some(|_, y, g| g / y.mul(2.0)?);
    /// e to the power of each element.
    Exp exp -> Float, Some(|_, y, g| g * y);
    /// The natural logarithm.
    Log log -> Float, Some(|x, _, g| g / x);
    /// The sine, of radians.
    Sin sin -> Float, Some(|x, _, g| g * x.cos()?);
    /// The cosine, of radians.
    Cos cos -> Float, Some(|x, _, g| g * x.sin()?.neg()?);
    /// The error function.
    Erf erf -> Float, Some(|x, _, g| g * x.square()?.neg()?.exp()?.mul(FRAC_2_SQRT_PI)?);
    /// The whole number at or below.
    Floor floor -> Same, None;
    /// The nearest whole number; halves go to the even one.
    Round round -> Same, None;
    /// `max(x, 0)`
    Relu relu -> Same, Some(|_, y, g| y.greater(0.0)?.select(g, 0.0));
    /// `x` above zero, and `exp(x) - 1` elsewhere.
    Elu elu -> Float, Some(|_, y, g| g * y.greater(0.0)?.select(1.0, y.add(1.0)?)?);
    /// The scaled ELU that keeps activations normalised.
    Selu selu -> Float, Some(|_, y, g| {
        g * y.greater(0.0)?.select(SELU_SCALE, y.add(SELU_SCALE * SELU_ALPHA)?)?
    });
    /// `1 / (1 + exp(-x))`
    Sigmoid sigmoid -> Float, Some(|_, y, g| g * y.mul((1.0 - y)?)?);
    /// The hyperbolic tangent.
    Tanh tanh -> Float, Some(|_, y, g| g * (1.0 - y.square()?)?);
    /// `log(1 + exp(x))`
    Softplus softplus -> Float, Some(|x, _, g| g * x.sigmoid()?);
}

table! {
    /// A function of two operands.
    Binary, [BinaryGradient; 2];

    /// `self + other`. `uint8` and `bool` widen to `int32`, and overflowing that is an error.
    Add add -> AtLeastInt32, Some([|_, _, _, g| Ok(g.clone()), |_, _, _, g| Ok(g.clone())]);
    /// `self - other`
    Sub sub -> AtLeastInt32, Some([|_, _, _, g| Ok(g.clone()), |_, _, _, g| g.neg()]);
    /// `self * other`
    Mul mul -> AtLeastInt32, Some([|_, b, _, g| g * b, |a, _, _, g| g * a]);
    /// `self / other`. Integers give `float32`.
    Div div -> Float, Some([|_, b, _, g| g / b, |_, b, y, g| g.mul(y)?.neg()? / b]);
    /// `self` to the power of `other`.
    Pow pow -> Power, Some([gradient_of_base, gradient_of_exponent]);
    /// The larger of the two, or NaN if either is.
    Maximum maximum -> Same, Some([
        |a, b, _, g| binary(g.engine(), Self::GreaterEqual, a, b)?.select(g, 0.0),
        |a, b, _, g| binary(g.engine(), Self::GreaterEqual, a, b)?.select(0.0, g),
    ]);
    /// The smaller of the two, or NaN if either is.
    Minimum minimum -> Same, Some([
        |a, b, _, g| binary(g.engine(), Self::LessEqual, a, b)?.select(g, 0.0),
        |a, b, _, g| binary(g.engine(), Self::LessEqual, a, b)?.select(0.0, g),
    ]);
    /// `self == other`, as `bool`.
    Equal equal -> Bool, None;
    /// `self != other`, as `bool`.
    NotEqual not_equal -> Bool, None;
    /// `self < other`, as `bool`.
    Less less -> Bool, None;
    /// `self <= other`, as `bool`.
    LessEqual less_equal -> Bool, None;
    /// `self > other`, as `bool`.
    Greater greater -> Bool, None;
    /// `self >= other`, as `bool`.
    GreaterEqual greater_equal -> Bool, None;
}

fn gradient_of_base(base: &Operand, exponent: &Operand, _: &Tensor, g: &Tensor) -> Result<Tensor> {
    let engine = g.engine();
    // Lowering an exponent of zero would give 0 * inf at a base of zero.
    let lowered = binary(
        engine,
        Binary::Sub,
        exponent,
        binary(engine, Binary::NotEqual, exponent, 0.0)?,
    )?;
    g.mul(exponent)? * binary(engine, Binary::Pow, base, lowered)?
}

fn gradient_of_exponent(base: &Operand, _: &Operand, y: &Tensor, g: &Tensor) -> Result<Tensor> {
    g.mul(y)?
        * binary(g.engine(), Binary::Equal, base, 0.0)?
            .select(1.0, base)?
            .log()?
}
