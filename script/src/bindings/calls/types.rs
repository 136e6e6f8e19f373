//! The types that scripts hold: their names, and how they print.

use std::any::TypeId;
use std::rc::Rc;

use nnscript_core::nn::{Layer, Model};
use nnscript_core::train::{Loss, Optimizer, OptimizerState, Schedule};
use nnscript_core::{Tensor, Variable};
use nnscript_engine::ext::{TensorExt, VariableExt};
use nnscript_io::names;
use nnscript_io::table::Table;
use nnscript_nn::binding::layer_identity;
use rhai::{Dynamic, FnPtr, ImmutableString};

use super::classes::Instance;
use super::natives::Natives;
use crate::bindings::callbacks::Callback;
use crate::bindings::custom::Jit;
use crate::bindings::data::datasets::Batches;
use crate::bindings::models::metrics::PendingResult;
use crate::bindings::tensors::open_sizes::{OpenRange, OpenSize};

const ITEMS_SHOWN: usize = 6;
const COLUMNS_SHOWN: usize = 12;

struct Type {
    /// As `type_of` gives it.
    name: &'static str,
    /// What usages call it before the dot.
    receivers: &'static [&'static str],
    id: fn() -> TypeId,
    rust_name: fn() -> &'static str,
    print: fn(&Dynamic) -> Option<String>,
}

macro_rules! types {
    ($($(#[$condition:meta])? $name:literal $receivers:tt: |$value:ident: $type:ty| $print:expr,)+) => {
        const TYPES: &[Type] = &[$($(#[$condition])? Type {
            name: $name,
            receivers: &$receivers,
            id: TypeId::of::<$type>,
            rust_name: std::any::type_name::<$type>,
            print: |value| value.read_lock::<$type>().map(|$value| $print),
        }),+];
    };
}

types! {
    "Tensor" ["t"]: |tensor: Tensor| tensor.to_string(),
    "Variable" ["t", "w"]: |w: Variable| {
        w.value().map_or_else(|_| format!("{:?}", *w), |t| format!("Variable({t})"))
    },
    "()" []: |open: OpenSize| open.size.to_string(),
    "range" []: |_range: OpenRange| "a range with an open bound".to_owned(),
    "Layer" ["layer"]: |layer: Layer| format!("{:?}", *layer),
    "Model" ["layer", "model"]: |model: Model| format!("{:?}", **model),
    "Instance" ["metric"]: |instance: Instance| instance.name.to_owned(),
    "Jit" ["step"]: |_jit: Jit| "a function from jit".to_owned(),
    "PendingResult" []: |_result: PendingResult| "a metric's result inside jit".to_owned(),
    "Schedule" ["schedule"]: |schedule: Schedule| format!("{:?}", *schedule),
    "Optimizer" ["optimizer"]: |optimizer: Optimizer| format!("{:?}", *optimizer),
    "OptimizerState" ["state"]: |_state: Rc<OptimizerState>| "an optimizer's state".to_owned(),
    "Loss" ["loss", "metric"]: |loss: Loss| format!("{:?}", *loss),
    "Dataset" ["data"]: |batches: Batches| batches.to_string(),
    "Callback" []: |callback: Callback| callback.name().to_owned(),
    #[cfg(feature = "tokenizer")]
    "Tokenizer" ["tokenizer"]: |tokenizer: Rc<nnscript_io::pretrained::tokenizer::Tokenizer>| {
        format!("Tokenizer({} tokens)", tokenizer.vocab_size())
    },
    "Range" []: |range: crate::search::Range| range.to_string(),
    "Table" ["table"]: |table: Table| {
        let columns: Vec<String> = table
            .columns
            .iter()
            .map(|column| names::quoted(&column.name))
            .collect();
        format!("Table({} rows of {})", table.rows.len(), names::list(&columns, COLUMNS_SHOWN))
    },
}

/// The types that a usage means by `receiver`.
pub(crate) fn receivers(receiver: &str) -> impl Iterator<Item = TypeId> {
    TYPES
        .iter()
        .filter(move |known| known.receivers.contains(&receiver))
        .map(|known| (known.id)())
        .chain((receiver == "closure").then(TypeId::of::<FnPtr>))
}

/// How one of these types prints.
pub(crate) fn printed(value: &Dynamic) -> Option<String> {
    TYPES.iter().find_map(|known| (known.print)(value))
}

/// For a tensor or a handle, a number that only its copies share while it lives.
pub(crate) fn identity(value: &Dynamic) -> Option<u64> {
    if let Some(tensor) = value.read_lock::<Tensor>() {
        return Some(tensor.serial());
    }
    let columns = |table: &Table| {
        table.columns.iter().fold(0usize, |hash, column| {
            hash.rotate_left(5) ^ Rc::as_ptr(column).addr()
        })
    };
    let address = (value
        .read_lock::<Variable>()
        .map(|variable| variable.identity()))
    .or_else(|| {
        value
            .read_lock::<Layer>()
            .map(|layer| layer_identity(&layer))
    })
    .or_else(|| {
        value
            .read_lock::<Model>()
            .map(|model| layer_identity(&model))
    })
    .or_else(|| {
        value
            .read_lock::<Rc<OptimizerState>>()
            .map(|state| state.steps().identity())
    })
    .or_else(|| {
        value
            .read_lock::<Instance>()
            .map(|it| Rc::as_ptr(&it.metric_state).addr())
    })
    .or_else(|| value.read_lock::<Table>().map(|table| columns(&table)));
    address.map(|address| address as u64)
}

pub(crate) fn install(natives: &mut Natives) {
    for known in TYPES {
        natives
            .module
            .set_custom_type_raw((known.rust_name)(), known.name);
        for printer in ["to_string", "to_debug"] {
            natives.add(printer, &[(known.id)()], |_, this| {
                Ok((known.print)(&this[0]).unwrap_or_default().into())
            });
        }
        // Rhai reads a property that has no getter as an index. A table's are its columns.
        if known.name != "Table" {
            natives.add(
                "index$get$",
                &[(known.id)(), TypeId::of::<ImmutableString>()],
                |site, arguments| {
                    Err(site
                        .run
                        .registry
                        .no_property(&arguments[0], &arguments[1].to_string()))
                },
            );
        }
    }
}

/// Some of Rhai's messages have a type's path in Rust.
pub(crate) fn with_script_type_names(message: String) -> String {
    TYPES.iter().fold(message, |message, known| {
        message.replace((known.rust_name)(), known.name)
    })
}

/// A value in a few words, for an error message.
pub(crate) fn describe(value: &Dynamic) -> String {
    match value.read_lock::<Tensor>() {
        Some(tensor) => format!("a tensor of {}", tensor.spec()),
        None if value.is_string() => format!("the string {}", brief(value, 0)),
        None => brief(value, 0),
    }
}

fn brief(value: &Dynamic, depth: usize) -> String {
    if let Ok(items) = value.as_array_ref() {
        let shown = if depth < 2 { ITEMS_SHOWN } else { 0 };
        let more = (items.len() > shown).then(|| "..".to_owned());
        let items: Vec<String> = items
            .iter()
            .take(shown)
            .map(|item| brief(item, depth + 1))
            .chain(more)
            .collect();
        return format!("[{}]", items.join(", "));
    }
    if let Some(tensor) = value.read_lock::<Tensor>() {
        return format!("{:?}", *tensor);
    }
    match value {
        _ if value.is_string() => names::quoted(&value.to_string()),
        _ if value.is_unit() => "()".to_owned(),
        _ if value.is_map() => "a map".to_owned(),
        _ if value.is_fnptr() => "a closure".to_owned(),
        _ if value.is::<Variable>() => "a Variable".to_owned(),
        _ => printed(value).unwrap_or_else(|| value.to_string()),
    }
}
