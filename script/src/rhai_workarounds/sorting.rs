//! Sorting arrays. Rhai's own functions call Rust's sort, which may panic if the order is not
//! total, as with a random comparator or a NaN. They also take a comparator's error for a tie.

use std::any::TypeId;
use std::cmp::Ordering;

use rhai::{Array, Dynamic, EvalAltResult, FnPtr, ImmutableString, Position};

use crate::bindings::calls::call::Site;
use crate::bindings::calls::convert::is_tensor;
use crate::bindings::calls::natives::{Natives, ensure_writable};
use crate::bindings::calls::types::describe;
use crate::fault::{Fault, Result};

#[derive(Clone, Copy)]
enum Direction {
    Ascending,
    Descending,
}

pub(crate) fn install(natives: &mut Natives) {
    let array = TypeId::of::<Array>();
    let closure = TypeId::of::<FnPtr>();
    for name in ["sort", "sort_by", "order", "order_by"] {
        natives.add_borrowing(name, &[array, closure], move |site, arguments| {
            let comparator = site.convert(arguments[1], "the comparator")?;
            apply(name, arguments[0], |items| {
                sort_with(site, items, &comparator)
            })
        });
    }
    natives.add_borrowing(
        "sort",
        &[array, TypeId::of::<ImmutableString>()],
        |site, arguments| {
            let comparator = FnPtr::new(arguments[1].to_string())?;
            apply("sort", arguments[0], |items| {
                sort_with(site, items, &comparator)
            })
        },
    );
    for (name, direction) in [
        ("sort", Direction::Ascending),
        ("order", Direction::Ascending),
        ("sort_desc", Direction::Descending),
        ("order_desc", Direction::Descending),
    ] {
        natives.add_borrowing(name, &[array], move |_, arguments| {
            apply(name, arguments[0], |items| sort_plain(items, direction))
        });
    }
}

/// The `sort` functions change the array, and the `order` functions give a copy.
fn apply(
    name: &str,
    array: &mut Dynamic,
    sort: impl FnOnce(&mut Array) -> Result<()>,
) -> Result<Dynamic> {
    if name.starts_with("order") {
        let mut copy = array.as_array_ref().expect("registered for arrays").clone();
        sort(&mut copy)?;
        return Ok(copy.into());
    }
    ensure_writable(array)?;
    sort(&mut array.as_array_mut().expect("registered for arrays"))?;
    Ok(Dynamic::UNIT)
}

fn sort_plain(items: &mut Array, direction: Direction) -> Result<()> {
    let [first, _, ..] = &items[..] else {
        return Ok(());
    };
    // Scripts catch these as Rhai's own errors.
    let refusal = |what: &str| {
        let message = format!("elements of {what} cannot be sorted");
        Err(Box::new(EvalAltResult::ErrorFunctionNotFound(
            message,
            Position::NONE,
        ))
        .into())
    };
    if items.iter().any(|item| item.type_id() != first.type_id()) {
        return refusal("different types");
    }
    let compare: fn(&Dynamic, &Dynamic) -> Option<Ordering> = match first {
        _ if first.is_int() => |a, b| a.as_int().partial_cmp(&b.as_int()),
        _ if first.is_float() => |a, b| a.as_float().partial_cmp(&b.as_float()),
        _ if first.is_char() => |a, b| a.as_char().partial_cmp(&b.as_char()),
        _ if first.is_bool() => |a, b| a.as_bool().partial_cmp(&b.as_bool()),
        _ if first.is_string() => |a, b| {
            a.as_immutable_string_ref()
                .as_deref()
                .partial_cmp(&b.as_immutable_string_ref().as_deref())
        },
        _ if first.is_unit() => return Ok(()),
        _ => return refusal(first.type_name()),
    };
    let is_nan = |item: &Dynamic| item.as_float().is_ok_and(f64::is_nan);
    items.sort_by(|a, b| match (compare(a, b), direction) {
        (Some(order), Direction::Ascending) => order,
        (Some(order), Direction::Descending) => order.reverse(),
        // NaN goes last either way.
        (None, _) => is_nan(a).cmp(&is_nan(b)),
    });
    Ok(())
}

/// Leaves the items as they were if the comparator fails.
fn sort_with(site: Site, items: &mut Array, comparator: &FnPtr) -> Result<()> {
    let is_before = |a: usize, b: usize| {
        says_before(&site.invoke(comparator, "|a, b|", [items[a].clone(), items[b].clone()])?)
    };
    let mut order = Vec::from_iter(0..items.len());
    merge_sort(&mut order, &is_before)?;
    *items = order.into_iter().map(|index| items[index].take()).collect();
    Ok(())
}

/// Whether a comparator's answer puts its first argument before its second.
fn says_before(answer: &Dynamic) -> Result<bool> {
    match (answer.as_int(), answer.as_float(), answer.as_bool()) {
        (Ok(number), ..) => Ok(number < 0),
        (_, Ok(number), _) => Ok(number < 0.0),
        (.., Ok(is_before)) => Ok(is_before),
        // What an `if` with no `else` gives.
        _ if answer.is_unit() => Ok(false),
        _ => {
            let help = if is_tensor(answer) {
                "use .item() for a tensor's number"
            } else {
                "give a negative number or true if a goes before b"
            };
            Err(Fault::argument(format!("the comparator gave {}", describe(answer))).help(help))
        }
    }
}

/// A stable sort that ends with every index in some place, whatever `is_before` says.
fn merge_sort(
    order: &mut [usize],
    is_before: &impl Fn(usize, usize) -> Result<bool>,
) -> Result<()> {
    if order.len() < 2 {
        return Ok(());
    }
    let middle = order.len() / 2;
    merge_sort(&mut order[..middle], is_before)?;
    merge_sort(&mut order[middle..], is_before)?;
    // This keeps an array that is nearly in order cheap to sort again.
    if !is_before(order[middle], order[middle - 1])? {
        return Ok(());
    }
    let left = order[..middle].to_vec();
    let mut right = middle;
    let mut filled = 0;
    for index in left {
        while right < order.len() && is_before(order[right], index)? {
            order[filled] = order[right];
            right += 1;
            filled += 1;
        }
        order[filled] = index;
        filled += 1;
    }
    Ok(())
}
