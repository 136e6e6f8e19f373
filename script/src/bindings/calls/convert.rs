//! Script values as Rust values, and back.

use std::path::PathBuf;

use nnscript_core::{
    DType, Engine, IntoSizes, OPEN, Operand, Shape, Size, Sizes, Tensor, Variable,
};
use rhai::{Array, Dynamic, FnPtr, INT, ImmutableString, Map};

use super::strings::tensor_value;
use super::types::describe;
use crate::bindings::tensors::open_sizes::{OpenSize, as_plain};
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// Rhai cannot report running out of memory, so a larger array is refused beforehand.
const MAX_ARRAY_ELEMENTS: usize = 50_000_000;

pub(crate) trait FromScript: Sized {
    /// What is accepted, as in "a tensor".
    fn expected() -> String;

    /// `None` if the value is of another kind.
    fn from_script(value: &Dynamic, engine: &Engine) -> Result<Option<Self>>;

    /// The value with any paths in it checked against what the host has granted.
    fn admitted(self, _run: &Run) -> Result<Self> {
        Ok(self)
    }
}

/// `type: "what is expected", |value| conversion to an Option`; without a conversion, a plain
/// downcast.
macro_rules! from_script {
    ($type:ty: $expected:literal) => {
        from_script!($type: $expected, |value| {
            value.read_lock::<$type>().map(|value| value.clone())
        });
    };
    ($type:ty: $expected:literal, |$value:ident $(, $engine:ident)?| $convert:expr) => {
        impl $crate::bindings::calls::convert::FromScript for $type {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn from_script(
                $value: &rhai::Dynamic,
                _engine: &nnscript_core::Engine,
            ) -> $crate::fault::Result<Option<Self>> {
                $(let $engine = _engine;)?
                Ok($convert)
            }
        }
    };
}
pub(crate) use from_script;

from_script!(Dynamic: "anything", |value| Some(value.flatten_clone()));
from_script!(Variable: "a Variable");
from_script!(FnPtr: "a closure");
from_script!(Map: "a map");
from_script!(ImmutableString: "a string");
from_script!(bool: "true or false", |value| value.as_bool().ok());
from_script!(f64: "a number", |value| number(value).or_else(|| number(&as_plain(value)?)));
from_script!(INT: "a whole number", |value| whole(value));
from_script!(isize: "a whole number", |value| whole(value));
from_script!(i32: "a whole number that fits in int32", |value| whole(value));
from_script!(usize: "a whole number that is not negative", |value| whole(value));
from_script!(String: "a string", |value| {
    value.as_immutable_string_ref().ok().map(|text| text.to_string())
});
from_script!(DType: "a dtype such as \"float32\"", |value, engine| {
    String::from_script(value, engine)?.map(|name| name.parse()).transpose()?
});
from_script!(Tensor: "a tensor", |value, engine| {
    let is_plain =
        value.is_array() || value.is_bool() || value.is::<OpenSize>() || number(value).is_some();
    if is_plain { Some(make_tensor(value, None, engine)?) } else { existing_tensor(value)? }
});
from_script!(Operand: "a tensor or a number", |value, engine| {
    match (value.as_int(), value.as_float()) {
        (Ok(integer), _) => Some(integer.into()),
        (_, Ok(float)) => Some(float.into()),
        _ => Tensor::from_script(value, engine)?.map(Operand::from),
    }
});

impl FromScript for PathBuf {
    fn expected() -> String {
        "a path".to_owned()
    }

    fn from_script(value: &Dynamic, engine: &Engine) -> Result<Option<Self>> {
        Ok(String::from_script(value, engine)?.map(Self::from))
    }

    fn admitted(self, run: &Run) -> Result<Self> {
        Ok(run.admit(self)?)
    }
}

/// `()` is `None`.
impl<T: FromScript> FromScript for Option<T> {
    fn expected() -> String {
        T::expected()
    }

    fn from_script(value: &Dynamic, engine: &Engine) -> Result<Option<Self>> {
        Ok(if value.is_unit() {
            Some(None)
        } else {
            T::from_script(value, engine)?.map(Some)
        })
    }

    fn admitted(self, run: &Run) -> Result<Self> {
        self.map(|value| value.admitted(run)).transpose()
    }
}

impl<T: FromScript> FromScript for Vec<T> {
    fn expected() -> String {
        format!("an array, each item {}", T::expected())
    }

    fn from_script(value: &Dynamic, engine: &Engine) -> Result<Option<Self>> {
        let Ok(items) = value.as_array_ref() else {
            return Ok(None);
        };
        items
            .iter()
            .map(|item| T::from_script(item, engine))
            .collect()
    }

    fn admitted(self, run: &Run) -> Result<Self> {
        self.into_iter().map(|item| item.admitted(run)).collect()
    }
}

/// An array, or one item standing for an array of one.
pub(crate) struct OneOrMore<T>(pub Vec<T>);

impl<T: FromScript> FromScript for OneOrMore<T> {
    fn expected() -> String {
        format!("{}, or an array of such", T::expected())
    }

    fn from_script(value: &Dynamic, engine: &Engine) -> Result<Option<Self>> {
        Ok(if value.is_array() {
            Vec::from_script(value, engine)?.map(Self)
        } else {
            T::from_script(value, engine)?.map(|item| Self(vec![item]))
        })
    }

    fn admitted(self, run: &Run) -> Result<Self> {
        self.0.admitted(run).map(Self)
    }
}

from_script!(Size: "a whole number", |value| match value.as_int() {
    Ok(size) => Some(size.into()),
    Err(_) => value.read_lock::<OpenSize>().map(|open| open.size.clone()),
});

/// A size that is not negative.
pub(crate) struct Count(pub Size);

from_script!(Count: "a whole number that is not negative", |value, engine| {
    Size::from_script(value, engine)?
        .filter(|size| size.fixed().is_none_or(|size| size >= 0))
        .map(Count)
});

impl FromScript for Sizes {
    fn expected() -> String {
        "an array of sizes such as [2, 3]".to_owned()
    }

    fn from_script(value: &Dynamic, engine: &Engine) -> Result<Option<Self>> {
        let Some(OneOrMore(given)) = OneOrMore::<Option<Count>>::from_script(value, engine)? else {
            return Ok(None);
        };
        // A literal `()` means what a bare `OPEN` on that axis does.
        let bare = Vec::from_iter(
            given
                .iter()
                .map(|size| if size.is_some() { 1 } else { OPEN }),
        )
        .into_sizes()?;
        let sizes = given
            .into_iter()
            .zip(bare.iter())
            .map(|(size, bare)| size.map_or(bare, |size| size.0));
        Ok(Some(Self::new(sizes)?))
    }
}

fn number(value: &Dynamic) -> Option<f64> {
    value
        .as_float()
        .or_else(|_| value.as_int().map(|integer| integer as f64))
        .ok()
}

fn whole<T: TryFrom<INT>>(value: &Dynamic) -> Option<T> {
    let whole = value
        .as_int()
        .ok()
        .or_else(|| as_plain(value)?.as_int().ok());
    whole?.try_into().ok()
}

pub(crate) fn is_tensor(value: &Dynamic) -> bool {
    value.is::<Tensor>() || value.is::<Variable>()
}

fn existing_tensor(value: &Dynamic) -> Result<Option<Tensor>> {
    Ok(match value.read_lock::<Variable>() {
        Some(variable) => Some(variable.value()?),
        None => value.read_lock::<Tensor>().map(|tensor| tensor.clone()),
    })
}

/// A tensor from a number, a tensor, or nested arrays of either.
pub(crate) fn make_tensor(
    value: &Dynamic,
    dtype: Option<DType>,
    engine: &Engine,
) -> Result<Tensor> {
    let mut sizes = Vec::new();
    measure(value, &mut sizes)?;
    let mut leaves = Leaves {
        numbers: Vec::new(),
        dtype: None,
        tensors: Vec::new(),
    };
    leaves.gather(value, &sizes, engine, has_open_size(value))?;
    let Some(first) = leaves.tensors.first() else {
        let dtype = dtype.or(leaves.dtype).unwrap_or(DType::F32);
        return Ok(engine.tensor_from_fn(sizes, dtype, |position| leaves.numbers[position])?);
    };
    if !leaves.numbers.is_empty() {
        return Err(Fault::argument(
            "an array that becomes a tensor cannot mix tensors with plain numbers",
        ));
    }
    let joined = if sizes.is_empty() {
        first.clone()
    } else {
        Tensor::stack(&leaves.tensors, 0)?.reshape_to(first.sizes().splice(0..0, sizes)?)?
    };
    Ok(joined.astype(dtype.unwrap_or(joined.dtype()))?)
}

/// Whether `value` is an open size, or a short array such as a shape that has one.
fn has_open_size(value: &Dynamic) -> bool {
    const LONGEST_SHAPE: usize = 16;
    match value.as_array_ref() {
        Ok(items) => items.len() <= LONGEST_SHAPE && items.iter().any(Dynamic::is::<OpenSize>),
        Err(_) => value.is::<OpenSize>(),
    }
}

/// Finds the shape from the first item at each depth.
pub(super) fn measure(value: &Dynamic, sizes: &mut Vec<usize>) -> Result<()> {
    let Ok(items) = value.as_array_ref() else {
        return Ok(());
    };
    sizes.push(items.len());
    Shape::new(&sizes)?;
    items.first().map_or(Ok(()), |first| measure(first, sizes))
}

struct Leaves {
    numbers: Vec<f64>,
    /// The narrowest type that holds the numbers.
    dtype: Option<DType>,
    tensors: Vec<Tensor>,
}

impl Leaves {
    /// With `as_tensors`, each number becomes a tensor, so that it can stand beside an open size.
    fn gather(
        &mut self,
        value: &Dynamic,
        sizes: &[usize],
        engine: &Engine,
        as_tensors: bool,
    ) -> Result<()> {
        let ragged = |expected: String| {
            Fault::shape(format!(
                "a tensor's rows must be alike, but {} is where {expected} should be",
                describe(value)
            ))
        };
        if let [size, inner @ ..] = sizes {
            let items = value
                .as_array_ref()
                .ok()
                .filter(|items| items.len() == *size);
            let items = items.ok_or_else(|| ragged(format!("an array of {size}")))?;
            return items
                .iter()
                .try_for_each(|item| self.gather(item, inner, engine, as_tensors));
        }
        let (number, dtype) = match (value.as_bool(), value.as_int(), value.as_float()) {
            (Ok(flag), ..) => (f64::from(flag), DType::Bool),
            (_, Ok(integer), _) => (integer as f64, DType::I32),
            (.., Ok(float)) => (float, DType::F32),
            _ if value.is_array() => return Err(ragged("a number".to_owned())),
            _ if value.is::<OpenSize>() => {
                self.tensors
                    .push(engine.size_as_tensor(value.clone_cast::<OpenSize>().size)?);
                return Ok(());
            }
            _ => {
                let foreign =
                    || Fault::argument(format!("a tensor holds numbers, not {}", describe(value)));
                self.tensors
                    .push(existing_tensor(value)?.ok_or_else(foreign)?);
                return Ok(());
            }
        };
        if as_tensors {
            self.tensors.push(engine.full([], number, dtype)?);
            return Ok(());
        }
        self.numbers.push(number);
        self.dtype = self.dtype.max(Some(dtype));
        Ok(())
    }
}

/// A count or a size, with `()` for [`OPEN`].
pub(crate) fn size(size: usize) -> Dynamic {
    if size == OPEN {
        Dynamic::UNIT
    } else {
        Dynamic::from_int(size as INT)
    }
}

pub(crate) fn shape(shape: Shape) -> Array {
    shape.iter().copied().map(size).collect()
}

pub(crate) fn array<T: Clone + 'static>(items: impl IntoIterator<Item = T>) -> Array {
    items.into_iter().map(Dynamic::from).collect()
}

pub(crate) fn map<K: AsRef<str>>(entries: impl IntoIterator<Item = (K, Dynamic)>) -> Map {
    entries
        .into_iter()
        .map(|(key, value)| (key.as_ref().into(), value))
        .collect()
}

/// One element, as the kind of script value that suits its type.
pub(crate) fn element(value: f64, dtype: DType) -> Dynamic {
    match dtype {
        DType::Bool => Dynamic::from_bool(value != 0.0),
        _ if dtype.is_float() => Dynamic::from_float(value),
        _ => Dynamic::from_int(value as INT),
    }
}

pub(crate) fn nested_arrays(tensor: &Tensor) -> Result<Dynamic> {
    let shape = tensor.shape();
    if !shape.is_open()
        && shape.iter().map(|&size| size.max(1)).product::<usize>() > MAX_ARRAY_ELEMENTS
    {
        let why = format!(
            "to_array gives at most {MAX_ARRAY_ELEMENTS} elements, and the shape is {shape}"
        );
        return Err(Fault::argument(why).help("take a slice first"));
    }
    let mut values = tensor.to_f64_vec()?.into_iter();
    Ok(nest(&shape, &mut || {
        element(values.next().unwrap_or_default(), tensor.dtype())
    }))
}

/// One tensor, or an array of them. An array of tensors must not be mistaken for their stack.
pub(crate) struct Tensors(pub Vec<Tensor>);

from_script!(Tensors: "a tensor, or an array of tensors", |value, engine| {
    if value
        .as_array_ref()
        .is_ok_and(|items| items.iter().any(is_tensor))
    {
        Vec::from_script(value, engine)?.map(Tensors)
    } else {
        Tensor::from_script(value, engine)?.map(|tensor| Tensors(vec![tensor]))
    }
});

/// As in Keras, one tensor is not wrapped in an array.
pub(crate) fn one_or_array(tensors: Vec<Tensor>) -> Dynamic {
    <[Tensor; 1]>::try_from(tensors).map_or_else(
        |several| several.into_iter().map(tensor_value).collect(),
        |[one]| tensor_value(one),
    )
}

/// Nested arrays of these sizes.
pub(super) fn nest(sizes: &[usize], next: &mut impl FnMut() -> Dynamic) -> Dynamic {
    match sizes {
        [] => next(),
        [size, inner @ ..] => Dynamic::from_array((0..*size).map(|_| nest(inner, next)).collect()),
    }
}
