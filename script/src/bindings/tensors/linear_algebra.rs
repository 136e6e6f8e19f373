//! Sums of products, and norms.

use nnscript_core::{Reduction, Tensor, ops};
use rhai::Dynamic;

use super::arranging::diagonal;
use super::basics::axes;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::OneOrMore;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "einsum(subscripts, ..)",
            "Einstein's summation, as in `einsum(\"bij,bjk->bik\", a, b)`.",
            einsum,
        )
        .variadic(),
        function(
            "t.dot(other)",
            "The product summed over its last axis and the other's last but one.",
            |call| Ok(ops::dot(&call.tensor()?, &call.get("other")?)?),
        ),
        function(
            "t.tensordot(other, axes = 2)",
            "The product summed over its last `axes` and the other's first, or over two arrays of axes.",
            tensordot,
        ),
        function(
            "t.dot_product_attention(key, value, #{ mask, scale, is_causal: false, dropout: 0.0 })",
            "Attention of this query, all three being `[batch, steps, heads, size]`, in memory that grows only as the \
             steps do. Keys and values may have fewer heads. The mask is broadcast to `[batch, heads, queries, keys]`, \
             and a query that sees no key gives zeros.",
            dot_product_attention,
        ),
        function(
            "t.outer(other)",
            "The matrix of each element times each of the other's.",
            |call| Ok(ops::outer(&call.tensor()?, &call.get("other")?)?),
        ),
        function(
            "t.trace(offset = 0, axis1 = 0, axis2 = 1)",
            "The sum of a diagonal.",
            |call| Ok(diagonal(call)?.reduce(Reduction::Sum, [-1], false)?),
        ),
        function(
            "t.norm(ord = (), axis = (), keepdims = false)",
            "The root of the sum of squares, or the norm of another order. Over two axes, `ord` may be 1, `inf`, \
             their negatives or `\"fro\"`.",
            norm,
        ),
        function(
            "t.normalize(axis = -1, order = 2, epsilon = 1e-7)",
            "Divided by its norm along an axis.",
            |call| {
                let tensor = call.tensor()?;
                Ok(ops::normalize(
                    &tensor,
                    call.get("order")?,
                    &axes(call, &tensor)?,
                    call.get("epsilon")?,
                )?)
            },
        ),
    ]
}

fn einsum(call: &Call) -> Result<Tensor> {
    let Some((equation, operands)) = call.positional.split_first() else {
        return Err(call.misuse("einsum needs subscripts"));
    };
    let equation: String = call.site.convert(equation, "einsum's subscripts")?;
    let operands = operands
        .iter()
        .map(|operand| call.site.convert(operand, "each operand of einsum"));
    Ok(ops::einsum(
        &equation,
        &operands.collect::<Result<Vec<_>>>()?,
    )?)
}

fn tensordot(call: &Call) -> Result<Tensor> {
    let tensor = call.tensor()?;
    let pairs = match call.get::<usize>("axes") {
        Ok(count) => {
            let count = count.min(tensor.rank() + 1) as isize;
            Vec::from_iter((0..count).map(|axis| [axis - count, axis]))
        }
        Err(_) => match &call.get::<Vec<OneOrMore<isize>>>("axes")?[..] {
            [OneOrMore(own), OneOrMore(other)] if own.len() == other.len() => {
                own.iter().zip(other).map(|(&a, &b)| [a, b]).collect()
            }
            _ => return Err(call.misuse("axes must be a number, or two arrays of one length")),
        },
    };
    Ok(ops::tensordot(&tensor, &call.get("other")?, &pairs)?)
}

fn norm(call: &Call) -> Result<Tensor> {
    let tensor = call.tensor()?;
    let axes = axes(call, &tensor)?;
    let keepdims = call.get("keepdims")?;
    let given: Dynamic = call.get("ord")?;
    if given.is_unit() || (axes.len() == 2 && given.to_string() == "fro") {
        return Ok(ops::norm(&tensor, 2.0, &axes, keepdims)?);
    }
    let order: f64 = call.get("ord")?;
    let summed = match axes[..] {
        [_] => return Ok(ops::norm(&tensor, order, &axes, keepdims)?),
        [rows, _] if order.abs() == 1.0 => rows,
        [_, columns] if order.is_infinite() => columns,
        _ => {
            return Err(call.misuse(format!(
                "a norm of order {order} over {} axes is not implemented",
                axes.len()
            )));
        }
    };
    let extreme = if order > 0.0 {
        Reduction::Max
    } else {
        Reduction::Min
    };
    Ok(ops::norm(&tensor, 1.0, &[summed], true)?.reduce(extreme, axes, keepdims)?)
}

fn dot_product_attention(call: &Call) -> Result<Tensor> {
    let mut options = ops::AttentionOptions::default();
    options.mask = call.get("mask")?;
    options.scale = call.get("scale")?;
    options.is_causal = call.get("is_causal")?;
    options.dropout = call.get("dropout")?;
    Ok(ops::dot_product_attention(
        &call.tensor()?,
        &call.get("key")?,
        &call.get("value")?,
        &options,
    )?)
}
