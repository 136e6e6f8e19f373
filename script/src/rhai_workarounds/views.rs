//! Stand-ins for a long array or vector of which the script is about to read only a part, as in
//! `table.word[i]`.
//!
//! A view is made only where the next link of the same chain is one of the functions here, so a
//! script never holds one. Anywhere else, the getter gives the whole value.

use std::any::{TypeId, type_name};
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use nnscript_core::{DType, Tensor};
use rhai::{Dynamic, EvalAltResult, INT};

use super::INDEXER;
use crate::bindings::calls::call::Site;
use crate::bindings::calls::convert::{from_script, size};
use crate::bindings::calls::natives::Natives;
use crate::bindings::tensors::index;
use crate::fault::Result;

const ARRAY_FUNCTIONS: [&str; 4] = [INDEXER, "get", "len", "get$len"];
const VECTOR_FUNCTIONS: [&str; 4] = [INDEXER, "len", "get$size", "get$shape"];

#[derive(Clone)]
struct ArrayView {
    len: usize,
    item: Rc<dyn Fn(usize) -> Dynamic>,
}

/// Makes a vector of the elements at some positions.
type Gather = dyn Fn(Site, &[usize]) -> Result<Tensor>;

#[derive(Clone)]
struct VectorView {
    len: usize,
    gather: Rc<Gather>,
}

from_script!(ArrayView: "an array");
from_script!(VectorView: "a tensor");

/// The array of `len` items, or a view of it where that will do.
pub(crate) fn array(site: Site, len: usize, item: impl Fn(usize) -> Dynamic + 'static) -> Dynamic {
    if site
        .run
        .calls_next(site.context.call_position(), &ARRAY_FUNCTIONS)
    {
        Dynamic::from(ArrayView {
            len,
            item: Rc::new(item),
        })
    } else {
        (0..len).map(item).collect()
    }
}

/// A view of a tensor with one axis, where that will do.
pub(crate) fn vector(
    site: Site,
    len: usize,
    gather: impl Fn(Site, &[usize]) -> Result<Tensor> + 'static,
) -> Option<Dynamic> {
    let will_do = site
        .run
        .calls_next(site.context.call_position(), &VECTOR_FUNCTIONS);
    will_do.then(|| {
        Dynamic::from(VectorView {
            len,
            gather: Rc::new(gather),
        })
    })
}

pub(crate) fn install(natives: &mut Natives) {
    let array = TypeId::of::<ArrayView>();
    let vector = TypeId::of::<VectorView>();
    let any = TypeId::of::<Dynamic>();

    natives
        .module
        .set_custom_type_raw(type_name::<ArrayView>(), "array");
    natives.add(INDEXER, &[array, any], |site, arguments| {
        index_array(site, &site.convert(&arguments[0], "it")?, &arguments[1])
    });
    natives.add("get", &[array, TypeId::of::<INT>()], |site, arguments| {
        let view: ArrayView = site.convert(&arguments[0], "it")?;
        let index: INT = site.convert(&arguments[1], "the index")?;
        // Rhai's `get` takes an index before the start for the start.
        let index = index.max(-(view.len as INT));
        Ok(position(index, view.len).map_or(Dynamic::UNIT, &*view.item))
    });
    for name in ["len", "get$len"] {
        natives.add(name, &[array], |site, this| {
            Ok(size(site.convert::<ArrayView>(&this[0], "it")?.len))
        });
    }

    natives
        .module
        .set_custom_type_raw(type_name::<VectorView>(), "Tensor");
    natives.add(INDEXER, &[vector, any], |site, arguments| {
        index_vector(site, &site.convert(&arguments[0], "it")?, &arguments[1]).map(Dynamic::from)
    });
    for name in ["len", "get$size"] {
        natives.add(name, &[vector], |site, this| {
            Ok(size(site.convert::<VectorView>(&this[0], "it")?.len))
        });
    }
    natives.add("get$shape", &[vector], |site, this| {
        Ok(vec![size(site.convert::<VectorView>(&this[0], "it")?.len)].into())
    });

    // The whole value would be a copy, which an assignment changes just before it is dropped.
    for view in [array, vector] {
        natives.add("index$set$", &[view, any, any], |_, _| Ok(Dynamic::UNIT));
    }
}

fn index_array(site: Site, view: &ArrayView, index: &Dynamic) -> Result<Dynamic> {
    let brackets = site.context.call_position();
    let index = index.as_int().map_err(|given| {
        let given = site.context.engine().map_type_name(given);
        Box::new(EvalAltResult::ErrorMismatchDataType(
            "i64".into(),
            given.into(),
            brackets,
        ))
    })?;
    let out_of_bounds = || Box::new(EvalAltResult::ErrorArrayBounds(view.len, index, brackets));
    Ok((view.item)(
        position(index, view.len).ok_or_else(out_of_bounds)?,
    ))
}

fn index_vector(site: Site, view: &VectorView, index: &Dynamic) -> Result<Tensor> {
    match Selection::of(index, view.len) {
        Some(Selection { positions, shape }) => {
            Ok((view.gather)(site, &positions)?.reshape(shape)?)
        }
        None => index::get(
            site,
            &(view.gather)(site, &Vec::from_iter(0..view.len))?,
            index,
        ),
    }
}

/// What an index picks from one axis.
pub(crate) struct Selection {
    pub positions: Vec<usize>,
    shape: Vec<isize>,
}

impl Selection {
    /// For a number, a range or a tensor of integers. Any other index, and one that is out of
    /// range, is left to the indexing of tensors, which goes through the whole axis.
    pub fn of(index: &Dynamic, len: usize) -> Option<Self> {
        if let Ok(index) = index.as_int() {
            return Some(Self {
                positions: vec![position(index, len)?],
                shape: Vec::new(),
            });
        }
        if let Some(range) = index.read_lock::<Range<INT>>() {
            return Some(Self::span(range.start, range.end, len));
        }
        if let Some(range) = index.read_lock::<RangeInclusive<INT>>() {
            let end = if *range.end() == -1 {
                INT::MAX
            } else {
                range.end().saturating_add(1)
            };
            return Some(Self::span(*range.start(), end, len));
        }
        let indices = index
            .read_lock::<Tensor>()
            .filter(|indices| indices.dtype() == DType::I32)?;
        let positions = indices
            .to_vec::<i32>()
            .ok()?
            .into_iter()
            .map(|index| position(index.into(), len));
        let shape = indices.shape().iter().map(|&size| size as isize).collect();
        Some(Self {
            positions: positions.collect::<Option<_>>()?,
            shape,
        })
    }

    fn span(start: INT, end: INT, len: usize) -> Self {
        let clamped = |bound: INT| position(bound, len).unwrap_or(if bound < 0 { 0 } else { len });
        let positions = Vec::from_iter(clamped(start)..clamped(end));
        Self {
            shape: vec![positions.len() as isize],
            positions,
        }
    }
}

/// Where `index` points among `len` items. A negative one counts from the end.
fn position(index: INT, len: usize) -> Option<usize> {
    let from_start = if index < 0 { index + len as INT } else { index };
    usize::try_from(from_start)
        .ok()
        .filter(|&position| position < len)
}
