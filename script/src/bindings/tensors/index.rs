//! What goes between a tensor's square brackets, for reading and for assignment.

use std::any::TypeId;
use std::ops::{Range, RangeInclusive};

use nnscript_core::{DType, Shape, Size, Tensor, Variable};
use nnscript_engine::ext::{EngineExt, TensorExt, set_rows};
use nnscript_engine::program::eagerly;
use rhai::{Dynamic, EvalAltResult, INT, Position};

use super::open_sizes::{OpenRange, OpenSize};
use crate::bindings::calls::call::Site;
use crate::bindings::calls::convert::from_script;
use crate::bindings::calls::natives::{Natives, ensure_writable};
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::write_back;

/// The choice made on one axis, or by a mask on as many as it has.
enum Pick {
    One(isize),
    Span(Range<isize>),
    Indices(Tensor),
    Mask(Tensor),
    OpenOne(Size),
    OpenSpan(OpenRange),
}

from_script!(Pick: "a whole number, a range, or a tensor of indices or booleans", |value, engine| {
    let bound = |bound: INT| bound.clamp(isize::MIN as INT, isize::MAX as INT) as isize;
    if let Ok(index) = value.as_int() {
        Some(Pick::One(bound(index)))
    } else if let Some(range) = value.read_lock::<Range<INT>>() {
        Some(Pick::Span(bound(range.start)..bound(range.end)))
    } else if let Some(range) = value.read_lock::<RangeInclusive<INT>>() {
        let end = if *range.end() == -1 {
            isize::MAX
        } else {
            bound(*range.end()).saturating_add(1)
        };
        Some(Pick::Span(bound(*range.start())..end))
    } else if let Some(index) = value.read_lock::<OpenSize>() {
        Some(Pick::OpenOne(index.size.clone()))
    } else if let Some(range) = value.read_lock::<OpenRange>() {
        Some(Pick::OpenSpan(range.clone()))
    } else if value.is_float() || value.is_bool() {
        None
    } else {
        let by_type = |picks: Tensor| {
            if picks.dtype() == DType::Bool {
                Pick::Mask(picks)
            } else {
                Pick::Indices(picks)
            }
        };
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

    fn apply(&self, tensor: &Tensor, axis: isize) -> Result<Tensor> {
        Ok(match self {
            Self::One(index) => tensor.index(axis, *index)?,
            Self::Span(Range {
                start: 0,
                end: isize::MAX,
            }) => tensor.clone(),
            Self::Span(range) => tensor.slice(axis, range.clone())?,
            Self::OpenOne(index) => tensor.index_sized(axis, index.clone())?,
            Self::OpenSpan(range) => {
                tensor.slice_sized(axis, range.start.clone(), range.stop.clone())?
            }
            Self::Indices(indices) => tensor.take(indices, axis)?,
            Self::Mask(mask) if axis == 0 => tensor.masked(mask)?,
            Self::Mask(mask) => {
                let size = tensor.shape()[axis as usize];
                tensor.take(&positions(tensor, &[size])?.masked(mask)?, axis)?
            }
        })
    }

    /// About how much of `axis` it keeps. An index that is out of range is an error with the whole
    /// shape.
    fn share(&self, shape: Shape, axis: usize) -> Result<f64> {
        let kept = match self {
            Self::One(_) => self.entries(shape, axis)?.0.len(),
            Self::Span(range) => clamped(range, shape[axis]).len(),
            Self::Indices(indices) => indices.size(),
            Self::Mask(_) | Self::OpenOne(_) | Self::OpenSpan(_) => return Ok(1.0),
        };
        Ok(kept as f64 / shape[axis].max(1) as f64)
    }

    /// The entries that it chooses from `axis` on, and the shape that reading gives them.
    fn entries(&self, shape: Shape, axis: usize) -> Result<(Vec<usize>, Vec<usize>)> {
        let entry = |index: f64| {
            let size = shape[axis] as f64;
            if index.fract() != 0.0 {
                return Err(Fault::argument(format!(
                    "indices must be whole numbers, not {}",
                    index as f32
                )));
            }
            if !(-size..size).contains(&index) {
                return Err(Fault::argument(format!(
                    "index {index} is out of range for axis {axis} of the shape {shape}"
                )));
            }
            Ok(if index < 0.0 { index + size } else { index } as usize)
        };
        let entries: Vec<usize> = match self {
            Self::One(index) => return Ok((vec![entry(*index as f64)?], Vec::new())),
            Self::Indices(indices) => {
                let entries = indices
                    .to_f64_vec()?
                    .into_iter()
                    .map(entry)
                    .collect::<Result<_>>()?;
                return Ok((entries, indices.shape().to_vec()));
            }
            Self::OpenOne(_) | Self::OpenSpan(_) => {
                return Err(
                    Fault::argument("an assignment cannot be indexed by an open size")
                        .help("build the result with where or concatenate"),
                );
            }
            Self::Span(range) => clamped(range, shape[axis]).collect(),
            Self::Mask(mask) => {
                if !shape[axis..].starts_with(&mask.shape()) {
                    let sizes = mask.shape();
                    return Err(Fault::shape(format!(
                        "a mask of shape {sizes} does not match {shape} from axis {axis} on"
                    )));
                }
                let flags = mask.to_vec::<bool>()?;
                (0..flags.len())
                    .filter(|&position| flags[position])
                    .collect()
            }
        };
        let count = entries.len();
        Ok((entries, vec![count]))
    }
}

/// As in Python: a negative bound counts from the end, and both stop at the ends.
fn clamped(range: &Range<isize>, size: usize) -> Range<usize> {
    let clamp = |bound: isize| {
        if bound < 0 {
            size.saturating_sub(bound.unsigned_abs())
        } else {
            size.min(bound as usize)
        }
    };
    clamp(range.start)..clamp(range.end)
}

pub(crate) fn install(natives: &mut Natives) {
    let tensor = TypeId::of::<Tensor>();
    let any = TypeId::of::<Dynamic>();
    for readable in [tensor, TypeId::of::<Variable>()] {
        natives.add("index$get$", &[readable, any], |site, arguments| {
            let mut picked = Dynamic::from(get(
                site,
                &site.convert(&arguments[0], "t")?,
                &arguments[1],
            )?);
            write_back::mark_as_read(site, &mut picked);
            Ok(picked)
        });
    }
    natives.add_borrowing("index$set$", &[tensor, any, any], |site, arguments| {
        if arguments[1].is_string() {
            // A property with no setter, for which this is the error that Rhai expects.
            return Err(Box::new(EvalAltResult::ErrorIndexingType(
                "Tensor".into(),
                Position::NONE,
            ))
            .into());
        }
        if !write_back::is_unchanged(site, arguments[2]) {
            ensure_writable(arguments[0])?;
            let value = site.convert(arguments[2], "what is assigned to a tensor's elements")?;
            let picks = picks(site, &site.convert(arguments[0], "t")?, arguments[1])?;
            set(
                &mut arguments[0]
                    .write_lock::<Tensor>()
                    .expect("registered for tensors"),
                &picks,
                &value,
            )?;
            // In `t[i][j] = v`, this is a row that does have to go back.
            write_back::mark_as_changed(arguments[0]);
        }
        Ok(Dynamic::UNIT)
    });
}

pub(crate) fn get(site: Site, tensor: &Tensor, index: &Dynamic) -> Result<Tensor> {
    pick(tensor, &picks(site, tensor, index)?)
}

/// Puts `value` where `picks` point, at a cost that follows the elements that change.
fn set(tensor: &mut Tensor, picks: &[Pick], value: &Tensor) -> Result<()> {
    if !tensor.dtype().is_float() && !fits_in(value, tensor.dtype())? {
        return Err(Fault::argument(format!(
            "a tensor of {} cannot hold what is assigned to it",
            tensor.dtype()
        ))
        .help("convert the tensor with astype(\"float32\"), or the value to the tensor's type"));
    }
    let lacks_values = |it: &Tensor| it.check_has_values().is_err();
    let is_unknown =
        |pick: &Pick| matches!(pick, Pick::Indices(it) | Pick::Mask(it) if lacks_values(it));
    if tensor.engine().is_recording() || lacks_values(tensor) || picks.iter().any(is_unknown) {
        *tensor = with_recorded_assignment(tensor, picks, value)?;
        return Ok(());
    }
    let rows = Rows::of(tensor, picks)?;
    Ok(set_rows(
        tensor,
        rows.axes,
        &rows.positions,
        Shape::new(rows.shape)?,
        value,
    )?)
}

/// Whether `dtype` can hold `value`. One that has no values yet is judged by its type.
fn fits_in(value: &Tensor, dtype: DType) -> Result<bool> {
    if value.check_has_values().is_err() {
        return Ok(value.dtype() <= dtype);
    }
    eagerly(value.engine(), || {
        Ok(value.astype(dtype)?.not_equal(value)?.sum()?.item()? == 0.0)
    })
}

/// [`set`] in operations alone, inside a plan or a model. It costs as much as a copy of the tensor.
fn with_recorded_assignment(tensor: &Tensor, picks: &[Pick], value: &Tensor) -> Result<Tensor> {
    if let [Pick::Mask(mask)] = picks
        && value.rank() + mask.rank() <= tensor.rank()
        && tensor.shape().starts_with(&mask.shape())
    {
        let chosen = mask
            .lined_up_with(tensor)?
            .select(value.astype(tensor.dtype())?, tensor)?;
        return Ok(chosen.broadcast_to(tensor.sizes())?);
    }
    let sizes = tensor.sizes();
    let axes: usize = picks.iter().map(Pick::axes).sum();
    let count = sizes.product(0..axes);
    let positions = tensor
        .engine()
        .count_to(&count)?
        .reshape_to(sizes.without(axes..sizes.rank())?)?;
    let as_rows = tensor.reshape_to(sizes.splice(0..axes, [count])?)?;
    Ok(as_rows
        .with_rows(&pick(&positions, picks)?, value)?
        .reshape_to(sizes)?)
}

/// What some picks choose, with the axes that they index taken as one.
struct Rows {
    axes: usize,
    positions: Vec<usize>,
    /// The shape that reading would give those.
    shape: Vec<usize>,
}

impl Rows {
    fn of(tensor: &Tensor, picks: &[Pick]) -> Result<Self> {
        if are_paired(picks) {
            let rows = paired_rows(tensor, picks)?;
            let positions = rows
                .to_f64_vec()?
                .into_iter()
                .map(|row| row as usize)
                .collect();
            return Ok(Self {
                axes: picks.len(),
                positions,
                shape: rows.shape().to_vec(),
            });
        }
        let mut rows = Self {
            axes: 0,
            positions: vec![0],
            shape: Vec::new(),
        };
        for pick in picks {
            let size: usize = tensor.shape()[rows.axes..][..pick.axes()].iter().product();
            let (entries, shape) = pick.entries(tensor.shape(), rows.axes)?;
            let within = |row: usize| entries.iter().map(move |entry| row * size + entry);
            rows.positions = rows.positions.into_iter().flat_map(within).collect();
            rows.shape.extend(shape);
            rows.axes += pick.axes();
        }
        Ok(rows)
    }
}

fn picks(site: Site, tensor: &Tensor, index: &Dynamic) -> Result<Vec<Pick>> {
    let picks = match index.as_array_ref() {
        Ok(axes) => axes
            .iter()
            .map(|axis| site.convert(axis, "an index"))
            .collect::<Result<Vec<Pick>>>()?,
        Err(_) => vec![site.convert(index, "an index")?],
    };
    match picks.iter().map(Pick::axes).sum::<usize>() {
        axes if axes <= tensor.rank() => Ok(picks),
        axes => Err(Fault::shape(format!(
            "this index is for {axes} axes, but the shape is {}",
            tensor.shape()
        ))
        .help("t[[i, j]] indexes two axes; for several rows, write t[tensor([i, j])]")),
    }
}

fn are_paired(picks: &[Pick]) -> bool {
    picks
        .iter()
        .filter(|pick| matches!(pick, Pick::Indices(_) | Pick::Mask(_)))
        .count()
        > 1
}

fn pick(tensor: &Tensor, picks: &[Pick]) -> Result<Tensor> {
    if are_paired(picks) {
        let rows = paired_rows(tensor, picks)?;
        let sizes = tensor.sizes();
        let as_rows =
            tensor.reshape_to(sizes.splice(0..picks.len(), [sizes.product(0..picks.len())])?)?;
        return Ok(as_rows.take(&rows, 0)?);
    }
    // Each pick copies what it keeps, so the one that keeps least goes first.
    let mut pending = Vec::new();
    let mut next_axis = 0;
    for pick in picks {
        pending.push((next_axis, pick, pick.share(tensor.shape(), next_axis)?));
        next_axis += pick.axes();
    }
    pending.sort_by(|a, b| b.2.total_cmp(&a.2));

    let mut picked = tensor.clone();
    while let Some((axis, pick, _)) = pending.pop() {
        let rank = picked.rank();
        picked = pick.apply(&picked, axis as isize)?;
        for (later, ..) in pending.iter_mut().filter(|(other, ..)| *other > axis) {
            *later = *later + picked.rank() - rank;
        }
    }
    Ok(picked)
}

/// Several tensors of indices are paired up element by element, as in NumPy. Gives the positions
/// that they name, with the axes that they index taken as one.
fn paired_rows(tensor: &Tensor, picks: &[Pick]) -> Result<Tensor> {
    let engine = tensor.engine();
    let mut rows = engine.zeros([], DType::I32)?;
    for (axis, pick) in picks.iter().enumerate() {
        let Pick::Indices(indices) = pick else {
            return Err(Fault::argument(
                "an index with several tensors can hold nothing but tensors of indices",
            )
            .help("index in two steps, or use t.take(indices, axis)"));
        };
        let size = tensor.sizes().get(axis);
        let entries = if indices.check_has_values().is_err()
            || size.fixed().is_none()
            || tensor.shape()[axis] <= indices.size()
        {
            // Taking from the axis's own numbers checks the indices' range.
            engine.count_to(&size)?.take(indices, 0)?
        } else {
            let (entries, shape) = pick.entries(tensor.shape(), axis)?;
            engine.tensor_from_fn(shape, DType::I32, |index| entries[index] as f64)?
        };
        rows = rows.mul(size)?.add(entries)?;
    }
    Ok(rows)
}

/// A tensor of `sizes` in which each element is its own position.
fn positions(tensor: &Tensor, sizes: &[usize]) -> Result<Tensor> {
    Ok(tensor
        .engine()
        .tensor_from_fn(sizes, DType::I32, |position| position as f64)?)
}
