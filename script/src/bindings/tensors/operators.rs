//! Operators on tensors. Each takes anything on its other side, since Rhai answers a comparison
//! that nobody has registered with a silent `false`.

use std::any::TypeId;

use nnscript_core::{DType, Operand, Tensor, Variable, ops};
use nnscript_engine::op::{self, Binary};
use rhai::Dynamic;

use crate::bindings::calls::call::Site;
use crate::bindings::calls::natives::{Natives, ensure_writable};
use crate::fault::{Fault, Result};

/// That of `*`.
const MATMUL_PRECEDENCE: u8 = 180;

pub(super) const ELEMENTWISE: [(&str, Binary); 11] = [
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

const LOGICAL: [(&str, Binary); 3] = [
    ("&", Binary::Minimum),
    ("|", Binary::Maximum),
    ("^", Binary::NotEqual),
];

pub(crate) fn install(natives: &mut Natives, rhai: &mut rhai::Engine) {
    rhai.register_custom_operator("@", MATMUL_PRECEDENCE)
        .expect("Rhai leaves @ free");
    let any = TypeId::of::<Dynamic>();
    for tensor in [TypeId::of::<Tensor>(), TypeId::of::<Variable>()] {
        for sides in [[tensor, any], [any, tensor]] {
            for (symbol, binary) in ELEMENTWISE {
                natives.add(symbol, &sides, move |site, sides| {
                    elementwise(site, symbol, binary, &sides)
                });
            }
            for (symbol, binary) in LOGICAL {
                natives.add(symbol, &sides, move |site, sides| {
                    let [a, b] = [0, 1].map(|side| mask(site, symbol, &sides[side]));
                    Ok(Dynamic::from(
                        op::binary(site.engine(), binary, a?, b?)?.astype(DType::Bool)?,
                    ))
                });
            }
            natives.add("%", &sides, |site, sides| {
                let [a, b] =
                    [0, 1].map(|side| site.convert::<Tensor>(&sides[side], "each side of %"));
                Ok(Dynamic::from(ops::remainder(&a?, &b?)?))
            });
            natives.add("@", &sides, |site, sides| {
                let [a, b] =
                    [0, 1].map(|side| site.convert::<Tensor>(&sides[side], "each side of @"));
                Ok(Dynamic::from(a?.matmul(&b?)?))
            });
        }
        natives.add("-", &[tensor], |site, this| {
            Ok(Dynamic::from(site.convert::<Tensor>(&this[0], "t")?.neg()?))
        });
        natives.add("!", &[tensor], |site, this| {
            Ok(Dynamic::from(mask(site, "!", &this[0])?.equal(0)?))
        });
    }

    for (symbol, (plain, binary)) in ["+=", "-=", "*=", "/=", "**="].into_iter().zip(ELEMENTWISE) {
        natives.add_borrowing(
            symbol,
            &[TypeId::of::<Tensor>(), any],
            move |site, sides| {
                ensure_writable(sides[0])?;
                let other: Operand =
                    site.convert(sides[1], format_args!("each side of {plain}"))?;
                op::binary_assign(
                    &mut sides[0]
                        .write_lock::<Tensor>()
                        .expect("Rhai matched its type"),
                    binary,
                    other,
                )?;
                // In `t[i] += 1`, this is a row that does have to go back.
                sides[0].set_tag(0);
                Ok(Dynamic::UNIT)
            },
        );
        // Rhai would fall back on `w = w - step`, and leave a tensor where the variable was.
        natives.add(symbol, &[TypeId::of::<Variable>(), any], move |_, _| {
            Err(
                Fault::argument(format!("{symbol} cannot change a Variable"))
                    .help("write w.assign(w - step), or start from w.value"),
            )
        });
    }
}

pub(super) fn elementwise(
    site: Site,
    symbol: &str,
    binary: Binary,
    sides: &[Dynamic],
) -> Result<Dynamic> {
    // `best == ()` is how a script asks whether a variable has been set.
    if matches!(symbol, "==" | "!=") && sides.iter().any(Dynamic::is_unit) {
        return Ok(Dynamic::from(symbol == "!="));
    }
    let [a, b] = [0, 1]
        .map(|side| site.convert::<Operand>(&sides[side], format_args!("each side of {symbol}")));
    Ok(Dynamic::from(op::binary(site.engine(), binary, a?, b?)?))
}

fn mask(site: Site, symbol: &str, value: &Dynamic) -> Result<Tensor> {
    let tensor: Tensor = site.convert(value, format_args!("what {symbol} works on"))?;
    if tensor.dtype() != DType::Bool {
        return Err(Fault::argument(format!(
            "{symbol} works on bool tensors, not on {}",
            tensor.spec()
        ))
        .help("compare first, in parentheses: (t > 0) & (t < 1). The power is **"));
    }
    Ok(tensor)
}
