//! Assertions.

use nnscript_core::{ErrorKind, Shape, Tensor};

use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::is_tensor;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "assert(condition, message = ())",
            "Throws unless the condition, or every element of it, is true.",
            assert,
        ),
        function(
            "assert_close(a, b, #{ rtol: 1e-5, atol: 1e-6 })",
            "Throws unless the shapes match and `abs(a - b) <= atol + rtol * abs(b)`. NaN fails.",
            assert_close,
        ),
    ]
}

fn assert(call: &Call) -> Result<()> {
    let holds = if is_tensor(&call.get("condition")?) {
        let condition: Tensor = call.get("condition")?;
        condition.all(condition.axes(), false)?.item()? != 0.0
    } else {
        call.get("condition")?
    };
    match call.get::<Option<String>>("message")? {
        _ if holds => Ok(()),
        Some(message) => Err(Fault::new(ErrorKind::Assertion, message)),
        None => Err(Fault::new(ErrorKind::Assertion, "an assertion failed")),
    }
}

fn assert_close(call: &Call) -> Result<()> {
    let rtol: f64 = call.get("rtol")?;
    let atol: f64 = call.get("atol")?;
    let (shape, a) = values(call, "a")?;
    let (other_shape, b) = values(call, "b")?;
    if shape != other_shape {
        return Err(Fault::new(
            ErrorKind::Assertion,
            format!("the shapes differ: {shape} and {other_shape}"),
        ));
    }
    let is_close =
        |a: f64, b: f64| a == b || (b.is_finite() && (a - b).abs() <= atol + rtol * b.abs());
    let pairs = a.into_iter().zip(b).enumerate();
    let apart: Vec<_> = pairs.filter(|&(_, (a, b))| !is_close(a, b)).collect();
    let gap = |(a, b): (f64, f64)| (a - b).abs();
    let Some(&(position, (a, b))) = apart.iter().max_by(|x, y| gap(x.1).total_cmp(&gap(y.1)))
    else {
        return Ok(());
    };
    let index: Vec<usize> = (0..shape.rank())
        .map(|axis| position / shape[axis + 1..].iter().product::<usize>() % shape[axis])
        .collect();
    let shown = |value: f64| {
        if f64::from(value as f32) == value {
            format!("{:?}", value as f32)
        } else {
            format!("{value:?}")
        }
    };
    let count = apart.len();
    let size = shape.size();
    let a = shown(a);
    let b = shown(b);
    let message = match shape.rank() {
        0 => format!("{a} is not close to {b}"),
        _ => format!(
            "{count} of {size} elements are not close\nthe furthest apart are {a} and {b}, at \
             {index:?}"
        ),
    };
    Err(Fault::new(
        ErrorKind::Assertion,
        format!("{message}\nrtol is {rtol:?} and atol is {atol:?}"),
    ))
}

/// A plain number keeps all of its precision.
fn values(call: &Call, name: &str) -> Result<(Shape, Vec<f64>)> {
    if let Ok(number) = call.get(name) {
        return Ok((Shape::SCALAR, vec![number]));
    }
    let tensor: Tensor = call.get(name)?;
    Ok((tensor.shape(), tensor.to_f64_vec()?))
}
