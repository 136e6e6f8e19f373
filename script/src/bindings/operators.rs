//! Operators on tensors. Each takes anything on its other side, since Rhai answers a comparison that
//! nobody has registered with a silent `false`.

use std::any::TypeId;

use nnscript_core::{Binary, DType, Operand, Tensor, Variable};
use rhai::{Array, Dynamic, Map};

use super::call::Site;
use super::convert::is_tensor;
use super::index;
use super::registry::Natives;
use crate::fault::{Fault, Result};

/// That of `*`.
const MATMUL_PRECEDENCE: u8 = 180;

const ELEMENTWISE: [(&str, Binary); 11] = [
    ("+", Binary::Add),
    ("-", Binary::Sub),
    ("*", Binary::Mul),
    ("/", Binary::Div),
    ("**", Binary::Pow),
    ("==", Binary::Equal),
    ("!=", Binary::NotEqual),
    ("<", Binary::Less),
    ("<=", Binary::LessEqual),
    (">", Binary::Greater),
    (">=", Binary::GreaterEqual),
];

const LOGICAL: [(&str, Binary); 3] =
    [("&", Binary::Minimum), ("|", Binary::Maximum), ("^", Binary::NotEqual)];

pub(super) fn install(natives: &mut Natives, rhai: &mut rhai::Engine) {
    rhai.register_custom_operator("@", MATMUL_PRECEDENCE).expect("Rhai leaves @ free");
    let any = TypeId::of::<Dynamic>();
    for tensor in [TypeId::of::<Tensor>(), TypeId::of::<Variable>()] {
        for sides in [[tensor, any], [any, tensor]] {
            for (symbol, binary) in ELEMENTWISE {
                natives.add(symbol, &sides, move |site, sides| elementwise(site, symbol, binary, &sides));
            }
            for (symbol, binary) in LOGICAL {
                natives.add(symbol, &sides, move |site, sides| {
                    let [a, b] = [0, 1].map(|side| mask(site, symbol, &sides[side]));
                    Ok(Dynamic::from(site.engine().binary(binary, a?, b?)?.astype(DType::Bool)?))
                });
            }
            natives.add("@", &sides, |site, sides| {
                let [a, b] = [0, 1].map(|side| site.convert::<Tensor>(&sides[side], "each side of @"));
                Ok(Dynamic::from(a?.matmul(&b?)?))
            });
        }
        natives.add("-", &[tensor], |site, this| {
            Ok(Dynamic::from(site.convert::<Tensor>(&this[0], "t")?.neg()?))
        });
        natives.add("!", &[tensor], |site, this| Ok(Dynamic::from(mask(site, "!", &this[0])?.equal(0)?)));
        natives.add("index$get$", &[tensor, any], |site, arguments| {
            Ok(Dynamic::from(index::get(site, &site.convert(&arguments[0], "t")?, &arguments[1])?))
        });
        for search in ["contains", "index_of"] {
            natives.add(search, &[TypeId::of::<Array>(), tensor], |_, _| Err(ambiguous_equality()));
        }
    }
    natives.add_setter("index$set$", &[TypeId::of::<Tensor>(), any, any], |site, arguments| {
        // Rhai offers a property back after a method has been called on it, as in `t.shape.len()`.
        if arguments[1].is_string() {
            return Err(Box::new(rhai::EvalAltResult::ErrorIndexingType(
                "Tensor".into(),
                rhai::Position::NONE,
            ))
            .into());
        }
        let value = site.convert(&arguments[2], "what is assigned to a tensor's elements")?;
        Ok(Dynamic::from(index::set(site, &site.convert(&arguments[0], "t")?, &arguments[1], &value)?))
    });
    for collection in [TypeId::of::<Array>(), TypeId::of::<Map>()] {
        for (symbol, when_equal) in [("==", true), ("!=", false)] {
            natives.add(symbol, &[collection, collection], move |site, sides| {
                Ok(Dynamic::from(are_equal(site, &sides[0], &sides[1])? == when_equal))
            });
        }
    }
}

fn elementwise(site: Site, symbol: &str, binary: Binary, sides: &[Dynamic]) -> Result<Dynamic> {
    // `best == ()` is how a script asks whether a variable has been set.
    if matches!(symbol, "==" | "!=") && sides.iter().any(Dynamic::is_unit) {
        return Ok(Dynamic::from(symbol == "!="));
    }
    let [a, b] =
        [0, 1].map(|side| site.convert::<Operand>(&sides[side], format_args!("each side of {symbol}")));
    Ok(Dynamic::from(site.engine().binary(binary, a?, b?)?))
}

fn mask(site: Site, symbol: &str, value: &Dynamic) -> Result<Tensor> {
    let tensor: Tensor = site.convert(value, format_args!("what {symbol} works on"))?;
    if tensor.dtype() != DType::Bool {
        return Err(Fault::argument(format!("{symbol} works on bool tensors, not on {}", tensor.spec()))
            .help("compare first, in parentheses: (t > 0) & (t < 1). The power is **"));
    }
    Ok(tensor)
}

/// Equality of arrays and maps. Rhai's own would take a tensor of results for `false`.
fn are_equal(site: Site, a: &Dynamic, b: &Dynamic) -> Result<bool> {
    let all_equal = |pairs: &mut dyn Iterator<Item = (&Dynamic, &Dynamic)>| {
        pairs.map(|(a, b)| are_equal(site, a, b)).find(|equal| !matches!(equal, Ok(true))).unwrap_or(Ok(true))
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
    match site.context.call_native_fn::<bool>("==", (a.clone(), b.clone())) {
        Err(_) if a.type_id() != b.type_id() => Ok(false),
        equal => Ok(equal?),
    }
}

fn ambiguous_equality() -> Fault {
    Fault::argument("tensors inside arrays and maps cannot be compared, since == gives a tensor")
        .help("compare them one by one, with assert_close(a, b) or (a == b).all().item()")
}
