//! Making, reading and reshaping tensors.

use nnscript_core::{DType, Distribution, Size, Sizes, Tensor, ops};
use nnscript_engine::ext::EngineExt;
use rhai::{Dynamic, INT};

use super::open_sizes::{self, any_is_open};
use crate::bindings::calls::call::Call;
use crate::bindings::calls::classes::setting;
use crate::bindings::calls::convert::{self, Count, OneOrMore};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};

pub(crate) fn making() -> Vec<Function> {
    vec![
        function(
            "tensor(values, #{ dtype })",
            "From nested arrays: `int32` if every number is an integer, else `float32`.",
            |call| convert::make_tensor(&call.get("values")?, call.get("dtype")?, call.engine()),
        ),
        function(
            "zeros(shape, #{ dtype: \"float32\" })",
            "Zero everywhere.",
            |call| filled(call, 0.0),
        ),
        function(
            "ones(shape, #{ dtype: \"float32\" })",
            "One everywhere.",
            |call| filled(call, 1.0),
        ),
        function(
            "full(shape, value, #{ dtype: \"float32\" })",
            "`value` everywhere.",
            |call| {
                if any_is_open(call, &["value"]) {
                    let value = call.get::<Tensor>("value")?.astype(call.get("dtype")?)?;
                    return Ok(value.broadcast_to(call.get::<Sizes>("shape")?)?);
                }
                filled(call, call.get("value")?)
            },
        ),
        function(
            "t.zeros_like(dtype = ())",
            "Zeros of its shape, and by default of its type.",
            |call| filled_like(call, 0.0),
        ),
        function("t.ones_like(dtype = ())", "The same with ones.", |call| {
            filled_like(call, 1.0)
        }),
        function(
            "t.full_like(fill_value, dtype = ())",
            "The same with any number.",
            |call| filled_like(call, call.get("fill_value")?),
        ),
        function(
            "eye(n, #{ dtype: \"float32\" })",
            "The identity matrix.",
            |call| {
                if any_is_open(call, &["n"]) {
                    return open_sizes::eye(call.engine(), call.get("n")?, call.get("dtype")?);
                }
                Ok(call.engine().eye(call.get("n")?, call.get("dtype")?)?)
            },
        ),
        function(
            "arange(start = (), stop = (), step = 1, #{ dtype })",
            "Counts up to `stop`, leaving it out. `arange(n)` starts at 0.",
            arange,
        ),
        function(
            "linspace(start, stop, n, #{ dtype: \"float32\" })",
            "`n` evenly spaced numbers, both ends included.",
            |call| {
                if any_is_open(call, &["start", "stop", "n"]) {
                    return open_sizes::linspace(call);
                }
                Ok(call.engine().linspace(
                    call.get("start")?,
                    call.get("stop")?,
                    call.get("n")?,
                    call.get("dtype")?,
                )?)
            },
        ),
        function(
            "one_hot(labels, num_classes)",
            "Each class id as a row of zeros with a one.",
            |call| {
                Ok(call
                    .get::<Tensor>("labels")?
                    .one_hot_sized(call.get::<Count>("num_classes")?.0)?)
            },
        ),
        function(
            "to_categorical(labels, num_classes = ())",
            "As `one_hot`, dropping a last axis of size 1 and counting the classes if need be.",
            to_categorical,
        ),
        function(
            "set_seed(n)",
            "Restarts all that is random. Without it or `--seed`, the seed is 0.",
            |call| {
                if call.engine().is_recording() {
                    return Err(Fault::argument(
                        "set_seed cannot be called inside jit or scan, whose closure is recorded \
                         once",
                    )
                    .help("call it before"));
                }
                call.engine().set_seed(call.get::<INT>("n")? as u64);
                Ok(())
            },
        ),
        function(
            "random_uniform(shape, minval = 0, maxval = 1)",
            "Evenly from `minval` up to `maxval`.",
            |call| {
                if any_is_open(call, &["minval", "maxval"]) {
                    return open_sizes::random_uniform(call, ["minval", "maxval"]);
                }
                random(
                    call,
                    Distribution::Uniform {
                        low: call.get("minval")?,
                        high: call.get("maxval")?,
                    },
                )
            },
        ),
        function(
            "random_normal(shape, mean = 0, stddev = 1)",
            "From the bell curve.",
            |call| {
                if any_is_open(call, &["mean", "stddev"]) {
                    return open_sizes::random_normal(call);
                }
                random(
                    call,
                    Distribution::Normal {
                        mean: call.get("mean")?,
                        stddev: call.get("stddev")?,
                    },
                )
            },
        ),
        function(
            "random_int(shape, low, high)",
            "`int32` from `low` up to `high`, leaving it out.",
            |call| {
                if any_is_open(call, &["low", "high"]) {
                    return open_sizes::random_int(call);
                }
                random(
                    call,
                    Distribution::Integers {
                        low: call.get("low")?,
                        high: call.get("high")?,
                    },
                )
            },
        ),
        function(
            "random_categorical(logits, num_samples)",
            "For each row, class ids drawn by its softmax.",
            |call| {
                Ok(ops::random_categorical(
                    &call.get("logits")?,
                    call.get("num_samples")?,
                )?)
            },
        ),
        function(
            "random_gamma(shape, alpha)",
            "From the gamma distribution of scale 1.",
            |call| {
                Ok(ops::random_gamma(
                    call.get::<Sizes>("shape")?,
                    &concentration(call, "alpha")?,
                )?)
            },
        ),
        function(
            "random_beta(shape, alpha, beta)",
            "From the beta distribution.",
            |call| {
                let [alpha, beta] = ["alpha", "beta"].map(|name| concentration(call, name));
                Ok(ops::random_beta(
                    call.get::<Sizes>("shape")?,
                    &alpha?,
                    &beta?,
                )?)
            },
        ),
        function(
            "permutation(n)",
            "The numbers below `n`, shuffled.",
            |call| {
                if any_is_open(call, &["n"]) {
                    return open_sizes::permutation(call.engine(), call.get("n")?);
                }
                Ok(call.engine().permutation(call.get("n")?)?)
            },
        ),
    ]
}

pub(crate) fn reading() -> Vec<Function> {
    vec![
        function(
            "t.shape",
            "The size of each axis. One that an `Input` leaves open prints as `()`, and works as \
             a size or a number.",
            |call| {
                Ok(rhai::Array::from_iter(
                    call.tensor()?.sizes().iter().map(open_sizes::size_value),
                ))
            },
        ),
        function("t.ndim", "The number of axes.", |call| {
            Ok(convert::size(call.tensor()?.rank()))
        }),
        function("t.size", "The number of elements.", |call| {
            Ok(open_sizes::size_value(call.tensor()?.sizes().elements()))
        }),
        function("t.dtype", "The elements' type, by name.", |call| {
            Ok(call.tensor()?.dtype().name())
        }),
        function(
            "t.mask",
            "Which of its steps are not padding, or `()`. Layers hand it on, and operators drop \
             it.",
            |call| {
                Ok(call
                    .tensor()?
                    .mask()
                    .cloned()
                    .map_or(Dynamic::UNIT, Dynamic::from))
            },
        ),
        function(
            "t.with_mask(mask)",
            "With this mask over its first axes, or with `()` none.",
            with_mask,
        ),
        function("t.len()", "The size of the first axis.", |call| {
            Ok(open_sizes::size_value(call.tensor()?.size_of(0)?))
        }),
        function(
            "t.item()",
            "The only element, as a plain number or boolean.",
            |call| {
                let tensor = call.tensor()?;
                Ok(convert::element(tensor.item()?, tensor.dtype()))
            },
        ),
        function("t.to_array()", "The elements as nested arrays.", |call| {
            convert::nested_arrays(&call.tensor()?)
        }),
    ]
}

pub(crate) fn shaping() -> Vec<Function> {
    vec![
        function(
            "t.slice(axis, start, stop = (), step = 1)",
            "A range of one axis, as Python's `start:stop:step`. Either bound may be `()`.",
            |call| {
                Ok(ops::strided_slice(
                    &call.tensor()?,
                    call.get("axis")?,
                    call.get("start")?,
                    call.get("stop")?,
                    call.get("step")?,
                )?)
            },
        ),
        function(
            "t.take(indices, axis = 0)",
            "The entries of one axis that `indices` name.",
            |call| {
                Ok(call
                    .tensor()?
                    .take(&call.get("indices")?, call.get("axis")?)?)
            },
        ),
        function(
            "t.astype(dtype)",
            "As another type. To an integer, it drops the fraction and saturates.",
            |call| Ok(call.tensor()?.astype(call.get("dtype")?)?),
        ),
        function("t.cast(dtype)", "The same.", |call| {
            Ok(call.tensor()?.astype(call.get("dtype")?)?)
        }),
        function(
            "t.reshape(shape)",
            "The same memory in another shape. One size may be -1, and `()` keeps an axis.",
            |call| {
                Ok(call
                    .tensor()?
                    .reshape_sized(call.get::<OneOrMore<Option<Size>>>("shape")?.0)?)
            },
        ),
        function(
            "t.transpose(axes = ())",
            "With the axes in the given order, or reversed.",
            |call| {
                Ok(match call.get::<Option<Vec<isize>>>("axes")? {
                    Some(axes) => call.tensor()?.permute(axes)?,
                    None => call.tensor()?.transpose()?,
                })
            },
        ),
        function("t.flatten()", "All elements along one axis.", |call| {
            Ok(call.tensor()?.flatten()?)
        }),
        function(
            "t.squeeze(axis = ())",
            "Without one axis of size 1, or without all of them.",
            |call| {
                Ok(match call.get("axis")? {
                    Some(axis) => call.tensor()?.squeeze_axis(axis)?,
                    None => call.tensor()?.squeeze()?,
                })
            },
        ),
        function(
            "t.expand_dims(axis)",
            "With a new axis of size 1.",
            |call| Ok(call.tensor()?.expand_dims(call.get("axis")?)?),
        ),
        function(
            "t.broadcast_to(shape)",
            "Repeated as broadcasting would.",
            |call| Ok(call.tensor()?.broadcast_to(call.get::<Sizes>("shape")?)?),
        ),
        function(
            "t.pad(pad_width, constant_values = 0, #{ mode: \"constant\" })",
            "With a border: one width, one `[before, after]`, or a pair for each axis. The `mode`, \
             which may also come second, can be `\"reflect\"`, `\"symmetric\"`, `\"edge\"` or \
             `\"wrap\"`.",
            pad,
        ),
        function(
            "t.tile(repeats)",
            "The whole tensor repeated along each axis.",
            |call| {
                let OneOrMore(repeats) = call.get::<OneOrMore<Count>>("repeats")?;
                Ok(call
                    .tensor()?
                    .tile_sized(&Vec::from_iter(repeats.into_iter().map(|times| times.0)))?)
            },
        ),
        function(
            "t.flip(axis = ())",
            "With some axes reversed, or all.",
            |call| {
                let tensor = call.tensor()?;
                Ok(axes(call, &tensor)?
                    .into_iter()
                    .try_fold(tensor, |tensor, axis| tensor.flip(axis))?)
            },
        ),
        function(
            "concatenate(tensors, axis = 0)",
            "Joined along an axis that they have.",
            |call| {
                Ok(Tensor::concatenate(
                    &call.get::<Vec<_>>("tensors")?,
                    call.get("axis")?,
                )?)
            },
        ),
        function(
            "stack(tensors, axis = 0)",
            "Joined along a new axis.",
            |call| {
                Ok(Tensor::stack(
                    &call.get::<Vec<_>>("tensors")?,
                    call.get("axis")?,
                )?)
            },
        ),
    ]
}

/// The call's `axis`, which is one, several, or `()` for all.
pub(crate) fn axes(call: &Call, tensor: &Tensor) -> Result<Vec<isize>> {
    Ok(call
        .get::<Option<OneOrMore<isize>>>("axis")?
        .map_or_else(|| tensor.axes(), |axes| axes.0))
}

fn filled(call: &Call, value: f64) -> Result<Tensor> {
    Ok(call
        .engine()
        .full(call.get::<Sizes>("shape")?, value, call.get("dtype")?)?)
}

fn filled_like(call: &Call, value: f64) -> Result<Tensor> {
    let tensor = call.tensor()?;
    let dtype = call
        .get::<Option<DType>>("dtype")?
        .unwrap_or(tensor.dtype());
    Ok(call.engine().full(tensor.sizes(), value, dtype)?)
}

/// A parameter of the gamma or the beta distribution.
fn concentration(call: &Call, name: &str) -> Result<Tensor> {
    match call.get::<f64>(name) {
        Ok(number) if number > 0.0 => Ok(call.engine().scalar(number)?),
        Ok(number) => Err(call.misuse(format!("{name} must be above 0, not {number}"))),
        Err(_) => call.get(name),
    }
}

fn random(call: &Call, distribution: Distribution) -> Result<Tensor> {
    Ok(call
        .engine()
        .random(call.get::<Sizes>("shape")?, distribution)?)
}

fn arange(call: &Call) -> Result<Tensor> {
    if any_is_open(call, &["start", "stop", "step"]) {
        return open_sizes::arange(call);
    }
    let (start, stop) = match (call.get("start")?, call.get("stop")?) {
        (Some(start), Some(stop)) => (start, stop),
        (Some(stop), None) | (None, Some(stop)) => (0.0, stop),
        (None, None) => return Err(call.misuse("arange needs stop")),
    };
    let is_float = |name| {
        call.get::<Dynamic>(name)
            .is_ok_and(|value| value.is_float())
    };
    let natural = if ["start", "stop", "step"].into_iter().any(is_float) {
        DType::F32
    } else {
        DType::I32
    };
    Ok(call.engine().arange(
        start,
        stop,
        call.get("step")?,
        call.get::<Option<_>>("dtype")?.unwrap_or(natural),
    )?)
}

fn to_categorical(call: &Call) -> Result<Tensor> {
    let mut labels: Tensor = call.get("labels")?;
    if let [_, .., 1] = *labels.shape() {
        labels = labels.squeeze_axis(-1)?;
    }
    let classes = match call.get("num_classes")? {
        Some(Count(classes)) => classes,
        None => Size::from((labels.max()?.item()? + 1.0).min(i32::MAX.into()) as usize),
    };
    Ok(labels.one_hot_sized(classes)?)
}

fn pad(call: &Call) -> Result<Tensor> {
    let tensor = call.tensor()?;
    let sizes = |counts: Vec<Count>| Vec::from_iter(counts.into_iter().map(|count| count.0));
    let widths = match call.get::<OneOrMore<Count>>("pad_width") {
        Ok(OneOrMore(everywhere)) => vec![sizes(everywhere); tensor.rank()],
        Err(_) => call
            .get::<Vec<Vec<Count>>>("pad_width")?
            .into_iter()
            .map(sizes)
            .collect(),
    };
    let pairs = widths.iter().map(|width| match &width[..] {
        [both] => Ok([both.clone(), both.clone()]),
        [before, after] => Ok([before.clone(), after.clone()]),
        _ => Err(Fault::argument(format!(
            "pad takes widths as [before, after], not {width:?}"
        ))),
    });
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    // Keras has the mode second.
    let (mode, value) = match call.get::<String>("constant_values") {
        Ok(mode) if !call.named.contains_key("mode") => (mode, 0.0),
        _ => (call.get("mode")?, call.get("constant_values")?),
    };
    if mode.eq_ignore_ascii_case("constant") {
        return Ok(tensor.pad_sized(&pairs, value)?);
    }
    if value != 0.0 {
        return Err(call.misuse("constant_values is only for the mode \"constant\""));
    }
    Ok(ops::pad_from_edges(
        &tensor,
        &pairs,
        setting(call, "mode", &mode.into())?,
    )?)
}

fn with_mask(call: &Call) -> Result<Tensor> {
    let tensor = call.tensor()?;
    let Some(mask) = call.get::<Option<Tensor>>("mask")? else {
        return Ok(tensor.with_mask(None));
    };
    Ok(nnscript_nn::binding::masked(&tensor, &mask)?)
}
