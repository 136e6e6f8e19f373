//! Rhai's functions on arrays and maps that ask a yes-or-no question. Its own take any answer but
//! `true` for `false`, so a comparison of tensors would be silently wrong in them.

use std::any::TypeId;

use nnscript_core::{Tensor, Variable};
use rhai::{Array, Dynamic, FnPtr, INT, Map};

use crate::bindings::calls::call::Site;
use crate::bindings::calls::convert::is_tensor;
use crate::bindings::calls::natives::{Natives, ensure_writable};
use crate::fault::{Fault, Result};

pub(crate) const NOT_A_CONDITION: &str =
    "a tensor is not true or false: use .item(), after .any() or .all() if it has several elements";

pub(crate) fn install(natives: &mut Natives) {
    let array = TypeId::of::<Array>();
    for collection in [array, TypeId::of::<Map>()] {
        for (symbol, when_equal) in [("==", true), ("!=", false)] {
            // Borrowed, so that `while queue != []` does not copy the queue.
            natives.add_borrowing(symbol, &[collection, collection], move |site, sides| {
                Ok(Dynamic::from(
                    are_equal(site, sides[0], sides[1])? == when_equal,
                ))
            });
        }
    }
    for tensor in [TypeId::of::<Tensor>(), TypeId::of::<Variable>()] {
        for search in ["contains", "index_of"] {
            natives.add(search, &[array, tensor], |_, _| Err(ambiguous_equality()));
        }
    }
    for name in [
        "filter", "some", "all", "find", "index_of", "retain", "drain",
    ] {
        natives.add_borrowing(
            name,
            &[array, TypeId::of::<FnPtr>()],
            move |site, arguments| {
                if matches!(name, "retain" | "drain") {
                    ensure_writable(arguments[0])?;
                }
                let test: FnPtr = site.convert(arguments[1], "the test")?;
                let mut items = arguments[0]
                    .write_lock::<Array>()
                    .expect("registered for arrays");
                with_test(site, name, &mut items, &test)
            },
        );
    }
}

/// Does what Rhai's function `name` does.
fn with_test(site: Site, name: &str, items: &mut Array, test: &FnPtr) -> Result<Dynamic> {
    let mut answers = items.iter_mut().zip(0..).map(|(item, index): (_, INT)| {
        let answer = test.call_raw_with_extra_args(
            name,
            site.context,
            Some(item),
            [],
            [index.into()],
            Some(0),
        )?;
        if is_tensor(&answer) {
            Err(Fault::argument(format!("the test of {name} gave a tensor")).help(NOT_A_CONDITION))
        } else {
            Ok(answer.as_bool().unwrap_or(false))
        }
    });
    let mut first = |wanted: bool| {
        let found = answers
            .by_ref()
            .enumerate()
            .find(|(_, answer)| !matches!(answer, Ok(other) if *other != wanted));
        found
            .map(|(index, answer)| answer.map(|_| index))
            .transpose()
    };
    Ok(match name {
        "some" => first(true)?.is_some().into(),
        "all" => first(false)?.is_none().into(),
        "index_of" => first(true)?.map_or(-1, |index| index as INT).into(),
        "find" => first(true)?.map_or(Dynamic::UNIT, |index| items[index].clone()),
        "filter" => {
            let answers = answers.collect::<Result<Vec<_>>>()?;
            items
                .iter()
                .zip(answers)
                .filter(|(_, answer)| *answer)
                .map(|(item, _)| item.clone())
                .collect()
        }
        _ => {
            let mut answers = answers.collect::<Result<Vec<_>>>()?.into_iter();
            items
                .extract_if(.., |_| answers.next() == Some(name == "drain"))
                .collect()
        }
    })
}

fn are_equal(site: Site, a: &Dynamic, b: &Dynamic) -> Result<bool> {
    let all_equal = |pairs: &mut dyn Iterator<Item = (&Dynamic, &Dynamic)>| {
        pairs
            .map(|(a, b)| are_equal(site, a, b))
            .find(|equal| !matches!(equal, Ok(true)))
            .unwrap_or(Ok(true))
    };
    if let (Ok(a), Ok(b)) = (a.as_array_ref(), b.as_array_ref()) {
        return Ok(a.len() == b.len() && all_equal(&mut a.iter().zip(&*b))?);
    }
    if let (Ok(a), Ok(b)) = (a.as_map_ref(), b.as_map_ref()) {
        return Ok(a.keys().eq(b.keys()) && all_equal(&mut a.values().zip(b.values()))?);
    }
    if (is_tensor(a) || is_tensor(b)) && !a.is_unit() && !b.is_unit() {
        return Err(ambiguous_equality());
    }
    match site
        .context
        .call_native_fn::<bool>("==", (a.clone(), b.clone()))
    {
        Err(_) if a.type_id() != b.type_id() => Ok(false),
        equal => Ok(equal?),
    }
}

fn ambiguous_equality() -> Fault {
    Fault::argument("tensors inside arrays and maps cannot be compared, since == gives a tensor")
        .help("compare them one by one, with assert_close(a, b) or (a == b).all().item()")
}
