//! Rhai's functions that can ask for any amount of memory in one operation, which would abort the
//! process. Each is weighed first, and then handed on to Rhai.

use std::any::TypeId;
use std::cell::LazyCell;
use std::rc::Rc;

use nnscript_core::ErrorKind;
use nnscript_engine::ext::Bytes;
use rhai::{
    Array, Blob, Dynamic, EvalAltResult, FnPtr, FuncRegistration, INT, ImmutableString, Map,
    NativeCallContext,
};

use crate::bindings::tensors::open_sizes::with_plain_sizes;
use crate::fault::{Fault, Result};
use crate::runner::Run;

/// Smaller requests are not worth trying out on the allocator.
const LARGE: usize = 1 << 20;

/// Closures that capture one another to this depth are taken for a cycle.
const MAX_CAPTURE_DEPTH: usize = 64;

/// The bytes that a call with these arguments would take, or somewhat more.
type Weigh = fn(&[&mut Dynamic]) -> usize;

pub(crate) fn install(run: &Rc<Run>, rhai: &mut rhai::Engine) {
    let int = TypeId::of::<INT>();
    let text = TypeId::of::<ImmutableString>();
    let letter = TypeId::of::<char>();
    let padded: Weigh = |arguments| count(arguments[1]).saturating_mul(weight(arguments[2], false));
    let guarded: [(&str, &[TypeId], Weigh); 7] = [
        (
            "pad",
            &[TypeId::of::<Array>(), int, TypeId::of::<Dynamic>()],
            padded,
        ),
        ("pad", &[TypeId::of::<Blob>(), int, int], |arguments| {
            count(arguments[1])
        }),
        ("blob", &[int], |arguments| count(arguments[0])),
        ("blob", &[int, int], |arguments| count(arguments[0])),
        ("replace", &[text, text, text], replaced),
        ("replace", &[text, letter, text], replaced),
        ("to_json", &[TypeId::of::<Map>()], |arguments| {
            weight(arguments[0], true)
        }),
    ];
    let plain = Rc::new(LazyCell::new(rhai::Engine::new));
    for (name, types, weigh) in guarded {
        let run = Rc::clone(run);
        let plain = Rc::clone(&plain);
        rhai.register_raw_fn(name, types, move |context: NativeCallContext, arguments| {
            let position = context.call_position();
            if arguments[0].is_read_only() && matches!(name, "pad" | "replace") {
                return Err(
                    EvalAltResult::ErrorNonPureMethodCallOnConstant(name.into(), position).into(),
                );
            }
            if name == "to_json" && has_closure_cycle(arguments[0], 0) {
                let fault =
                    Fault::argument("to_json cannot write a closure that captures what holds it")
                        .help("remove the closure from the map first");
                return Err(run.throw(fault, position));
            }
            make_room(&run, name, weigh(arguments)).map_err(|fault| run.throw(fault, position))?;
            if name == "to_json" {
                return plain.eval_fn_call::<Dynamic>(
                    name,
                    Some(&mut with_plain_sizes(arguments[0])),
                    (),
                );
            }
            let (first, rest) = arguments.split_at_mut(1);
            let rest: Vec<Dynamic> = rest.iter_mut().map(|argument| argument.take()).collect();
            plain.eval_fn_call::<Dynamic>(name, Some(first[0]), rest)
        });
    }
    pad_strings_with::<char>(run, rhai);
    pad_strings_with::<ImmutableString>(run, rhai);
}

/// Rhai's own counts the characters again for each that it adds, which can take hours and cannot be
/// cancelled.
fn pad_strings_with<Filler: Clone + ToString + 'static>(run: &Rc<Run>, rhai: &mut rhai::Engine) {
    let run = Rc::clone(run);
    let pad = move |context: NativeCallContext,
                    text: &mut ImmutableString,
                    length: INT,
                    filler: Filler| {
        let missing = count(&length.into()).saturating_sub(text.chars().count());
        make_room(&run, "pad", missing.saturating_mul(size_of::<char>()))
            .map(|()| *text += String::from_iter(filler.to_string().chars().cycle().take(missing)))
            .map_err(|fault| run.throw(fault, context.call_position()))
    };
    FuncRegistration::new("pad")
        .with_purity(false)
        .register_into_engine(rhai, pad);
}

fn make_room(run: &Run, name: &str, bytes: usize) -> Result<()> {
    if run.refuses_allocation(bytes) {
        return Err(Fault::new(ErrorKind::Interrupted, "interrupted"));
    }
    if bytes >= LARGE
        && std::hint::black_box(&mut Vec::<u8>::new())
            .try_reserve_exact(bytes)
            .is_err()
    {
        let message = format!(
            "out of memory: {name} needs {}, and the system refused it",
            Bytes(bytes)
        );
        return Err(
            Fault::new(ErrorKind::OutOfMemory, message).help("check the length that it was given")
        );
    }
    Ok(())
}

fn count(length: &Dynamic) -> usize {
    length
        .as_int()
        .map_or(0, |length| length.max(0).try_into().unwrap_or(usize::MAX))
}

fn replaced(arguments: &[&mut Dynamic]) -> usize {
    let [text, found, substitute] = [0, 1, 2].map(|index| arguments[index].to_string());
    text.matches(&found)
        .count()
        .saturating_mul(substitute.len())
}

/// The bytes of a copy of `value`. Copies share their strings, unless they are `spelled_out`.
fn weight(value: &Dynamic, spelled_out: bool) -> usize {
    let total = |items: &mut dyn Iterator<Item = &Dynamic>| {
        items.fold(0, |total: usize, item| {
            total.saturating_add(weight(item, spelled_out))
        })
    };
    let inside = (value.as_array_ref().map(|items| total(&mut items.iter())))
        .or_else(|_| value.as_map_ref().map(|map| total(&mut map.values())))
        .or_else(|_| value.as_blob_ref().map(|blob| blob.len()))
        .or_else(|_| {
            value
                .as_immutable_string_ref()
                .map(|text| if spelled_out { text.len() } else { 0 })
        });
    inside.unwrap_or(0).saturating_add(size_of::<Dynamic>())
}

/// Rhai's `to_json` writes out what each closure captures. On a cycle it overflows the stack, or
/// panics at the variable that the call itself has locked.
fn has_closure_cycle(value: &Dynamic, depth: usize) -> bool {
    if depth > MAX_CAPTURE_DEPTH || (value.is_shared() && value.is_locked()) {
        return true;
    }
    if let Ok(items) = value.as_array_ref() {
        return items.iter().any(|item| has_closure_cycle(item, depth));
    }
    if let Ok(map) = value.as_map_ref() {
        return map.values().any(|item| has_closure_cycle(item, depth));
    }
    let closure = value.read_lock::<FnPtr>();
    closure.is_some_and(|closure| {
        closure
            .iter_curry()
            .any(|captured| has_closure_cycle(captured, depth + 1))
    })
}
