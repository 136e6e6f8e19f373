//! Open sizes as script values. `x.shape[1]` of an open axis prints as `()` and equals it, but
//! knows what it stands for. That of a slice such as `x[[.., ..10]]` prints and compares as 10, and
//! is the true length wherever a tensor is computed from it.
//!
//! With whole numbers and other sizes, arithmetic gives a size again. With anything else, the size
//! becomes an `int32` tensor of one element, which a model works out at each call.

use std::any::TypeId;

use nnscript_core::{DType, Distribution, Engine, Operand, Size, Sizes, Tensor};
use nnscript_engine::op::{Binary, binary};
use rhai::{Dynamic, INT};

use super::operators::{ELEMENTWISE, elementwise};
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert;
use crate::bindings::calls::natives::Natives;
use crate::fault::{Fault, Result};

/// Beyond this, a power of a size is computed as a tensor.
const LARGEST_POWER: INT = 8;

/// A size that is not a fixed number.
#[derive(Clone)]
pub(crate) struct OpenSize {
    pub size: Size,
    /// Whether it is the result of a script's arithmetic, and not straight from a shape.
    is_computed: bool,
}

/// A size from a shape: a whole number, unless it is open.
pub(crate) fn size_value(size: Size) -> Dynamic {
    value(size, false)
}

fn computed(size: Size) -> Dynamic {
    value(size, true)
}

fn value(size: Size, is_computed: bool) -> Dynamic {
    size.fixed().map_or_else(
        || Dynamic::from(OpenSize { size, is_computed }),
        Dynamic::from_int,
    )
}

/// An open size as plain data: the number that it prints as, or `()`. `None` for any other value.
pub(crate) fn as_plain(value: &Dynamic) -> Option<Dynamic> {
    let nominal = value.read_lock::<OpenSize>()?.size.nominal();
    Some(nominal.map_or(Dynamic::UNIT, Dynamic::from_int))
}

/// A copy of `value` with each open size in it as plain data.
pub(crate) fn with_plain_sizes(value: &Dynamic) -> Dynamic {
    if let Ok(items) = value.as_array_ref() {
        return Dynamic::from_array(items.iter().map(with_plain_sizes).collect());
    }
    if let Ok(map) = value.as_map_ref() {
        return Dynamic::from_map(
            map.iter()
                .map(|(key, item)| (key.clone(), with_plain_sizes(item)))
                .collect(),
        );
    }
    as_plain(value).unwrap_or_else(|| value.clone())
}

/// A range that has an open bound.
#[derive(Clone)]
pub(crate) struct OpenRange {
    pub start: Size,
    pub stop: Option<Size>,
}

pub(crate) fn install(natives: &mut Natives) {
    let size = TypeId::of::<OpenSize>();
    let any = TypeId::of::<Dynamic>();
    for sides in [[size, any], [any, size]] {
        for (symbol, function) in ELEMENTWISE {
            natives.add(symbol, &sides, move |site, sides| {
                operator(site, symbol, function, &sides)
            });
        }
        natives.add("%", &sides, |site, sides| {
            let [a, b] = both(site, &sides, "each side of %")?;
            Ok(computed(&a - quotient(&a, &b)? * b))
        });
        natives.add("..", &sides, |site, sides| range(site, &sides, false));
        natives.add("..=", &sides, |site, sides| range(site, &sides, true));
    }
    let int = TypeId::of::<INT>();
    for sides in [[size, int], [int, size], [size, size]] {
        natives.add("min", &sides, |site, sides| {
            let [a, b] = both(site, &sides, "each argument of min")?;
            Ok(computed(a.min(b)))
        });
        natives.add("max", &sides, |site, sides| {
            let [a, b] = both(site, &sides, "each argument of max")?;
            Ok(computed(a.max(b)))
        });
    }
    natives.add("-", &[size], |site, this| {
        Ok(computed(site.convert::<Size>(&this[0], "it")? * -1))
    });
    natives.add("to_int", &[size], |_, this| {
        Ok(as_plain(&this[0])
            .filter(Dynamic::is_int)
            .unwrap_or_else(|| this[0].clone()))
    });
    natives
        .module
        .set_iter_result(TypeId::of::<OpenRange>(), |range| {
            let OpenRange { start, stop } = range.cast();
            match (start.nominal(), stop.and_then(|stop| stop.nominal())) {
                (Some(start), Some(stop)) => Box::new((start..stop).map(|index| Ok(index.into()))),
                _ => Box::new(std::iter::once(Err(
                    "a loop cannot run to an open size; give the Input a fixed size there".into(),
                ))),
            }
        });
    natives.add("to_float", &[size], |site, this| {
        Ok(Dynamic::from(
            site.convert::<Tensor>(&this[0], "it")?.astype(DType::F32)?,
        ))
    });
}

fn both(site: Site, sides: &[Dynamic], what: &str) -> Result<[Size; 2]> {
    Ok([
        site.convert(&sides[0], what)?,
        site.convert(&sides[1], what)?,
    ])
}

fn operator(site: Site, symbol: &str, function: Binary, sides: &[Dynamic]) -> Result<Dynamic> {
    if let Some(answer) = compare(function, sides) {
        return Ok(answer.into());
    }
    if function == Binary::Add && sides.iter().any(Dynamic::is_string) {
        let text = |side: &Dynamic| as_plain(side).unwrap_or_else(|| side.clone()).to_string();
        return Ok(String::from_iter(sides.iter().map(text)).into());
    }
    if !sides
        .iter()
        .all(|side| side.is_int() || side.is::<OpenSize>())
    {
        return elementwise(site, symbol, function, sides);
    }
    let [a, b] = both(site, sides, symbol)?;
    let result = match (function, b.fixed()) {
        (Binary::Add, _) => a + b,
        (Binary::Sub, _) => a - b,
        (Binary::Mul, _) => a * b,
        (Binary::Div, _) => quotient(&a, &b)?,
        (Binary::Pow, Some(power @ 0..=LARGEST_POWER)) => {
            (0..power).fold(1.into(), |product: Size, _| product * &a)
        }
        _ => return elementwise(site, symbol, function, sides),
    };
    Ok(computed(result))
}

/// The answer to a comparison, where that is a plain boolean and not a tensor.
fn compare(function: Binary, sides: &[Dynamic]) -> Option<bool> {
    let [a, b] = [0, 1].map(|side| as_plain(&sides[side]).unwrap_or_else(|| sides[side].clone()));
    if let (Ok(a), Ok(b)) = (a.as_int(), b.as_int()) {
        return match function {
            Binary::Equal => Some(a == b),
            Binary::NotEqual => Some(a != b),
            Binary::Less => Some(a < b),
            Binary::LessEqual => Some(a <= b),
            Binary::Greater => Some(a > b),
            Binary::GreaterEqual => Some(a >= b),
            _ => None,
        };
    }
    // A size from a shape is equal to `()` and to other open ones. `n % 2 == 0` is a question for
    // each call.
    let is_computed = |side: &Dynamic| {
        side.read_lock::<OpenSize>()
            .is_some_and(|open| open.is_computed)
    };
    let needs_values = sides
        .iter()
        .any(|side| is_computed(side) || convert::is_tensor(side))
        && !sides.iter().any(Dynamic::is_unit);
    let is_equality = matches!(function, Binary::Equal | Binary::NotEqual);
    (is_equality && !needs_values)
        .then(|| (a.is_unit() && b.is_unit()) == (function == Binary::Equal))
}

/// Rounded towards zero, as Rhai divides whole numbers.
fn quotient(a: &Size, b: &Size) -> Result<Size> {
    if b.fixed() == Some(0) {
        return Err(Fault::argument("an open size cannot be divided by zero"));
    }
    // Of a size's two parts one is zero, and so is a size divided by zero.
    let parts = |size: &Size| [size.max(0), (size * -1).max(0)];
    let [above, below] = parts(a);
    let by = |divisor: Size| &above / &divisor - &below / &divisor;
    let [positive, negative] = parts(b).map(by);
    Ok(positive - negative)
}

fn range(site: Site, sides: &[Dynamic], is_inclusive: bool) -> Result<Dynamic> {
    let [start, stop] =
        [0, 1].map(|side| site.convert::<Option<Size>>(&sides[side], "each bound of a range"));
    let mut stop = stop?;
    if is_inclusive {
        stop = stop
            .filter(|last| last.fixed() != Some(-1))
            .map(|last| last + 1);
    }
    Ok(Dynamic::from(OpenRange {
        start: start?.unwrap_or(0.into()),
        stop,
    }))
}

/// Whether any of these arguments is an open size.
pub(super) fn any_is_open(call: &Call, names: &[&str]) -> bool {
    names.iter().any(|name| {
        call.get::<Dynamic>(name)
            .is_ok_and(|value| value.is::<OpenSize>())
    })
}

pub(super) fn eye(engine: &Engine, size: Size, dtype: DType) -> Result<Tensor> {
    let positions = engine.count_to(size)?;
    Ok(positions.expand_dims(1)?.equal(&positions)?.astype(dtype)?)
}

pub(super) fn arange(call: &Call) -> Result<Tensor> {
    let (start, stop): (Size, Size) = match (call.get("start")?, call.get("stop")?) {
        (Some(start), Some(stop)) => (start, stop),
        (Some(stop), None) | (None, Some(stop)) => (0.into(), stop),
        (None, None) => return Err(call.misuse("arange needs stop")),
    };
    let step: Size = call.get("step")?;
    if step.fixed() == Some(0) {
        return Err(call.misuse("arange cannot count in steps of 0"));
    }
    let direction = step.fixed().map_or(1, i64::signum);
    let stride = (&step * direction).max(0);
    let count = (((stop - &start) * direction + &stride - 1) / stride).max(0);
    let numbers = call.engine().count_to(count)?.mul(step)?.add(start)?;
    Ok(numbers.astype(call.get::<Option<_>>("dtype")?.unwrap_or(DType::I32))?)
}

pub(super) fn linspace(call: &Call) -> Result<Tensor> {
    let count: Size = call.get("n")?;
    let fractions = call.engine().count_to(&count)?.div((count - 1).max(1))?;
    Ok(between(&fractions, call.get("start")?, call.get("stop")?)?.astype(call.get("dtype")?)?)
}

/// The places at these fractions of the way from `low` to `high`.
fn between(fractions: &Tensor, low: Operand, high: Operand) -> Result<Tensor> {
    Ok(fractions
        .mul(binary(fractions.engine(), Binary::Sub, high, &low)?)?
        .add(low)?)
}

/// Uniform numbers between the arguments of these names.
pub(super) fn random_uniform(call: &Call, [low, high]: [&str; 2]) -> Result<Tensor> {
    let unit = Distribution::Uniform {
        low: 0.0,
        high: 1.0,
    };
    between(
        &call.engine().random(call.get::<Sizes>("shape")?, unit)?,
        call.get(low)?,
        call.get(high)?,
    )
}

pub(super) fn random_int(call: &Call) -> Result<Tensor> {
    // Rounding may carry a number up to the bound that is left out.
    let last = call.get::<Size>("high")? - 1;
    Ok(random_uniform(call, ["low", "high"])?
        .floor()?
        .astype(DType::I32)?
        .minimum(last)?)
}

pub(super) fn random_normal(call: &Call) -> Result<Tensor> {
    let standard = Distribution::Normal {
        mean: 0.0,
        stddev: 1.0,
    };
    let numbers = call
        .engine()
        .random(call.get::<Sizes>("shape")?, standard)?;
    Ok(numbers
        .mul(call.get::<Operand>("stddev")?)?
        .add(call.get::<Operand>("mean")?)?)
}

pub(super) fn permutation(engine: &Engine, len: Size) -> Result<Tensor> {
    let keys = Distribution::Integers {
        low: i32::MIN,
        high: i32::MAX,
    };
    Ok(engine.random(Sizes::new([len])?, keys)?.argsort(0)?)
}
