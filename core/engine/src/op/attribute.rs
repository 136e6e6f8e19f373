//! What an operation holds beside its operands, as typed places that can be read and written.

use alloc::vec::Vec;

use super::{Distribution, Extent, Literal, Padding};
use crate::{
    collect::TryVec,
    dtype::DType,
    error::Result,
    shape::{Size, Sizes},
};

/// Is shown each attribute of an operation, with its stored name.
pub type Visit<'a> = &'a mut dyn FnMut(&'static str, Attribute) -> Result<()>;

/// One attribute of an operation.
pub enum Attribute<'a> {
    /// Yes or no.
    Flag(&'a mut bool),
    /// Two of those.
    Flags(&'a mut [bool; 2]),
    /// An axis, or a count that is never open.
    Index(&'a mut usize),
    /// Two of those.
    Pair(&'a mut [usize; 2]),
    /// Any number of those.
    Indices(&'a mut Vec<usize>),
    /// Any number.
    Number(&'a mut f64),
    /// The key of some random numbers.
    Seed(&'a mut u64),
    /// An element type.
    DType(&'a mut DType),
    /// What a window does at an edge.
    Padding(&'a mut Padding),
    /// What random numbers are drawn from.
    Distribution(&'a mut Distribution),
    /// For each operand of a function: a plain number, or `None` for the next input.
    Literals(&'a mut [Option<Literal>]),
    /// A size, which may be open.
    Size(&'a mut Size),
    /// One that may be left out.
    OptionalSize(&'a mut Option<Size>),
    /// Two of them.
    SizePair(&'a mut [Size; 2]),
    /// A shape.
    Sizes(&'a mut Sizes),
    /// A shape that may refer to the input's.
    Extents(&'a mut Vec<Extent>),
}

impl Attribute<'_> {
    pub(crate) fn change_open_sizes(
        self,
        change: &mut dyn FnMut(&Size) -> Result<Size>,
    ) -> Result<()> {
        let mut update = |size: &mut Size| {
            if size.fixed().is_none() {
                *size = change(size)?;
            }
            Ok(())
        };
        match self {
            Self::Size(size) | Self::OptionalSize(Some(size)) => update(size),
            Self::SizePair(pair) => pair.iter_mut().try_for_each(update),
            Self::Sizes(sizes) if sizes.is_fixed() => Ok(()),
            Self::Sizes(sizes) => {
                let changed = sizes
                    .iter()
                    .map(|mut size| update(&mut size).map(|()| size));
                *sizes = Sizes::new(changed.try_vec()?)?;
                Ok(())
            }
            Self::Extents(extents) => extents.iter_mut().try_for_each(|extent| match extent {
                Extent::Exactly(size) => update(size),
                Extent::Like(_) | Extent::Rest => Ok(()),
            }),
            Self::OptionalSize(None)
            | Self::Flag(_)
            | Self::Flags(_)
            | Self::Index(_)
            | Self::Pair(_)
            | Self::Indices(_)
            | Self::Number(_)
            | Self::Seed(_)
            | Self::DType(_)
            | Self::Padding(_)
            | Self::Distribution(_)
            | Self::Literals(_) => Ok(()),
        }
    }
}
