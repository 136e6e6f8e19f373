//! Epilogues that are simple enough to apply to a GEMM's sums before they leave the registers.

use super::{
    Interpreter, Program,
    fast_path::{BoundAdam, FastPath},
};
use crate::cpu::{Operands, simd::Vector};

/// The results go to the kernel's first output, and have the bits that the interpreter would give.
#[derive(Clone, Copy)]
pub(in crate::cpu) enum InRegisters {
    Nothing,
    /// The floor is zero for a ReLU, and otherwise minus infinity.
    Bias {
        bias: *const f32,
        floor: f32,
    },
    /// Each result's level is as far from `levels` as the result is from `output`.
    ReluGradient {
        levels: *const f32,
        output: *const f32,
    },
}

/// Evaluates `$body` in a copy of its own for each kind of `$finish`, so that it does not ask again at each vector.
macro_rules! for_each_kind {
    ($finish:ident, $body:expr) => {{
        use $crate::cpu::fused::InRegisters;
        match $finish {
            InRegisters::Nothing => {
                let $finish = InRegisters::Nothing;
                $body
            }
            InRegisters::Bias { bias, floor } => {
                let $finish = InRegisters::Bias { bias, floor };
                $body
            }
            InRegisters::ReluGradient { levels, output } => {
                let $finish = InRegisters::ReluGradient { levels, output };
                $body
            }
        }
    }};
}
pub(in crate::cpu) use for_each_kind;

impl Program {
    /// Whether it can be done [in registers](InRegisters), on results in rows of `columns`.
    pub fn fits_registers(&self, columns: usize) -> bool {
        match self.fast_path {
            Some(FastPath::Bias { len, .. }) => len == columns,
            Some(FastPath::ReluGradient { .. }) => true,
            Some(FastPath::Adam(_)) | None => false,
        }
    }

    /// What it then does, with these operands.
    pub(in crate::cpu) fn in_registers(
        &self,
        operands: Operands,
        columns: usize,
    ) -> Option<InRegisters> {
        match *self
            .fast_path
            .as_ref()
            .filter(|_| self.fits_registers(columns))?
        {
            FastPath::Bias {
                input, has_relu, ..
            } => Some(InRegisters::Bias {
                bias: operands.input(input),
                floor: if has_relu { 0.0 } else { f32::NEG_INFINITY },
            }),
            FastPath::ReluGradient { input } => Some(InRegisters::ReluGradient {
                levels: operands.input(input),
                output: operands.output(0),
            }),
            FastPath::Adam(_) => None,
        }
    }

    /// Whether it is Adam's update by a GEMM's result. That is too long for [`InRegisters`], which every shape of
    /// tile has a copy of.
    pub fn is_adam_epilogue(&self) -> bool {
        matches!(&self.fast_path, Some(FastPath::Adam(adam)) if adam.gradient.is_none())
    }

    /// That update, if it is one.
    ///
    /// # Safety
    /// `operands` must be valid for the fusion.
    pub(in crate::cpu) unsafe fn as_adam(&self, operands: Operands) -> Option<BoundAdam> {
        match &self.fast_path {
            Some(FastPath::Adam(adam)) if self.is_adam_epilogue() => {
                // SAFETY: the caller guarantees the operands.
                Some(unsafe { adam.bind(operands) })
            }
            _ => None,
        }
    }
}

impl InRegisters {
    /// What `epilogue` does to results in rows of `columns`, if it is that simple.
    pub fn of(epilogue: Option<&Interpreter>, columns: usize) -> Option<Self> {
        epilogue.map_or(Some(Self::Nothing), |epilogue| {
            epilogue.program.in_registers(epilogue.operands, columns)
        })
    }

    /// The same for a caller that counts columns from `first`.
    #[inline(always)]
    pub fn skipping(self, first: usize) -> Self {
        match self {
            Self::Bias { bias, floor } => Self::Bias {
                bias: bias.wrapping_add(first),
                floor,
            },
            other => other,
        }
    }

    /// The first `lanes` results from `column` on, which will be stored at `to`.
    ///
    /// # Safety
    /// Those results must exist, and unless this is `Nothing`, `to` must be their place in the output.
    #[inline(always)]
    pub unsafe fn apply<V: Vector>(
        self,
        sums: V,
        to: *const f32,
        column: usize,
        lanes: usize,
    ) -> V {
        // SAFETY: the bias has an element for each column, and the levels one for each result.
        unsafe {
            match self {
                Self::Nothing => sums,
                Self::Bias { bias, floor } => {
                    (sums + V::load_some(bias.add(column), lanes)).at_least(V::splat(floor))
                }
                Self::ReluGradient { levels, output } => {
                    let levels = V::load_some(levels.offset(to.offset_from(output)), lanes);
                    V::splat(0.0).less(levels).and(sums)
                }
            }
        }
    }
}
