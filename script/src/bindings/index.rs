//! What goes between a tensor's square brackets, for reading and for assignment.

use std::any::TypeId;
use std::ops::{Range, RangeInclusive};

use nnscript_core::{DType, Tensor, Variable};
use rhai::{Dynamic, EvalAltResult, INT, Position};

use super::call::Site;
use super::convert::from_script;
use super::natives::{Natives, ensure_writable};
use crate::fault::{Fault, Result};

/// The choice made on one axis, or by a mask on as many as it has.
enum Pick {
    One(isize),
    Span(Range<isize>),
    Through(RangeInclusive<isize>),
    Indices(Tensor),
    Mask(Tensor),
}

from_script!(Pick: "a whole number, a range, or a tensor of indices or booleans", |value, engine| {
    let bound = |bound: INT| bound.clamp(isize::MIN as INT, isize::MAX as INT) as isize;
    if let Ok(index) = value.as_int() {
        Some(Pick::One(bound(index)))
    } else if let Some(range) = value.read_lock::<Range<INT>>() {
        Some(Pick::Span(bound(range.start)..bound(range.end)))
    } else if let Some(range) = value.read_lock::<RangeInclusive<INT>>() {
        Some(Pick::Through(bound(*range.start())..=bound(*range.end())))
    } else if value.is_float() || value.is_bool() {
        None
    } else {
        let by_type = |picks: Tensor| if picks.dtype() == DType::Bool { Pick::Mask(picks) } else { Pick::Indices(picks) };
        Tensor::from_script(value, engine)?.map(by_type)
    }
});

impl Pick {
    fn axes(&self) -> usize {
        match self {
            Self::Mask(mask) => mask.rank(),
            _ => 1,
        }
    }
}

pub(super) fn install(natives: &mut Natives) {
    let (tensor, any) = (TypeId::of::<Tensor>(), TypeId::of::<Dynamic>());
    for readable in [tensor, TypeId::of::<Variable>()] {
        natives.add("index$get$", &[readable, any], |site, arguments| {
            let mut picked = Dynamic::from(get(site, &site.convert(&arguments[0], "t")?, &arguments[1])?);
            picked.set_tag(stamp(site).unwrap_or(0) as _);
            Ok(picked)
        });
    }
    natives.add_borrowing("index$set$", &[tensor, any, any], |site, arguments| {
        if arguments[1].is_string() {
            // A property with no setter, for which this is the error that Rhai expects.
            return Err(Box::new(EvalAltResult::ErrorIndexingType("Tensor".into(), Position::NONE)).into());
        }
        if stamp(site) != Some(arguments[2].tag() as _) {
            ensure_writable(arguments[0])?;
            let value = site.convert(arguments[2], "what is assigned to a tensor's elements")?;
            let changed = set(site, &site.convert(arguments[0], "t")?, arguments[1], &value)?;
            *arguments[0].write_lock::<Tensor>().expect("registered for tensors") = changed;
            // In `t[i][j] = v`, this is a row that does have to go back.
            arguments[0].set_tag(0);
        }
        Ok(Dynamic::UNIT)
    });
}

/// A number for this pair of brackets. After `t[0].to_array().len()`, Rhai assigns the
/// row back in case it changed. A row that bears the brackets' own stamp has not, so `t` need not be copied.
fn stamp(site: Site) -> Option<i32> {
    let position = site.context.call_position();
    let column = i16::try_from(position.position()?).ok()?;
    Some((position.line()? as i32) << 15 | i32::from(column))
}

pub(super) fn get(site: Site, tensor: &Tensor, index: &Dynamic) -> Result<Tensor> {
    pick(tensor, &picks(site, tensor, index)?)
}

/// A copy of `tensor` with `value` where `index` points.
fn set(site: Site, tensor: &Tensor, index: &Dynamic, value: &Tensor) -> Result<Tensor> {
    let (picks, shape) = (picks(site, tensor, index)?, tensor.shape());
    if !tensor.dtype().is_float() && value.astype(tensor.dtype())?.not_equal(value)?.sum()?.item()? > 0.0 {
        return Err(Fault::argument(format!(
            "a tensor of {} cannot hold what is assigned to it",
            tensor.dtype()
        ))
        .help("convert the tensor with astype(\"float32\"), or the value to the tensor's type"));
    }
    // With the indexed axes as one, indexing the row numbers tells which rows to replace.
    let (indexed, rest) = shape.split_at(picks.iter().map(Pick::axes).sum());
    let rows = pick(&positions(tensor, indexed)?, &picks)?;
    let as_rows = tensor.reshape(signed(&[&[indexed.iter().product()], rest].concat()))?;
    Ok(as_rows.with_rows(&rows, value)?.reshape(signed(&shape))?)
}

fn picks(site: Site, tensor: &Tensor, index: &Dynamic) -> Result<Vec<Pick>> {
    let picks = match index.as_array_ref() {
        Ok(axes) => axes.iter().map(|axis| site.convert(axis, "an index")).collect::<Result<Vec<Pick>>>()?,
        Err(_) => vec![site.convert(index, "an index")?],
    };
    match picks.iter().map(Pick::axes).sum::<usize>() {
        axes if axes <= tensor.rank() => Ok(picks),
        axes => {
            Err(Fault::shape(format!("this index is for {axes} axes, but the shape is {}", tensor.shape()))
                .help("t[[i, j]] indexes two axes; for several rows, write t[tensor([i, j])]"))
        }
    }
}

fn pick(tensor: &Tensor, picks: &[Pick]) -> Result<Tensor> {
    if picks.iter().filter(|pick| matches!(pick, Pick::Indices(_) | Pick::Mask(_))).count() > 1 {
        return pick_pairs(tensor, picks);
    }
    // From the last axis back, so that those which vanish do not renumber the others.
    let mut axis = picks.iter().map(Pick::axes).sum::<usize>() as isize;
    picks.iter().rev().try_fold(tensor.clone(), |tensor, pick| {
        axis -= pick.axes() as isize;
        Ok(match pick {
            Pick::One(index) => tensor.index(axis, *index)?,
            Pick::Span(Range { start: 0, end: isize::MAX }) => tensor,
            Pick::Span(range) => tensor.slice(axis, range.clone())?,
            Pick::Through(range) => tensor.slice(axis, range.clone())?,
            Pick::Indices(indices) => tensor.take(indices, axis)?,
            Pick::Mask(mask) if axis == 0 => tensor.masked(mask)?,
            Pick::Mask(mask) => {
                let size = tensor.shape()[axis as usize];
                tensor.take(&positions(&tensor, &[size])?.masked(mask)?, axis)?
            }
        })
    })
}

/// Several tensors of indices are paired up element by element, as in NumPy.
fn pick_pairs(tensor: &Tensor, picks: &[Pick]) -> Result<Tensor> {
    let shape = tensor.shape();
    let mut rows = tensor.engine().zeros([], DType::I32)?;
    for (pick, &size) in picks.iter().zip(shape.iter()) {
        let Pick::Indices(indices) = pick else {
            return Err(Fault::argument(
                "an index with several tensors can hold nothing but tensors of indices",
            )
            .help("index in two steps, or use t.take(indices, axis)"));
        };
        // Taking from the axis's own numbers checks the indices' range.
        rows = rows.mul(size as i64)?.add(positions(tensor, &[size])?.take(indices, 0)?)?;
    }
    Ok(tensor.reshape([&[-1], &signed(&shape[picks.len()..])[..]].concat())?.take(&rows, 0)?)
}

/// A tensor of `sizes` in which each element is its own position.
fn positions(tensor: &Tensor, sizes: &[usize]) -> Result<Tensor> {
    Ok(tensor.engine().tensor_from_fn(sizes, DType::I32, |position| position as f64)?)
}

fn signed(sizes: &[usize]) -> Vec<isize> {
    sizes.iter().map(|&size| size as isize).collect()
}
