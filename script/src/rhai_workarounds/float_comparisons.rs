//! Exact comparisons of plain numbers. Rhai's own allow for rounding, by arithmetic that makes both
//! `1e30 < inf` and `1e-20 > 0.0` false.

use rhai::{FLOAT, INT};

type Comparison = fn(&FLOAT, &FLOAT) -> bool;

const COMPARISONS: [(&str, Comparison); 6] = [
    ("==", FLOAT::eq),
    ("!=", FLOAT::ne),
    ("<", FLOAT::lt),
    ("<=", FLOAT::le),
    (">", FLOAT::gt),
    (">=", FLOAT::ge),
];

pub(crate) fn install(rhai: &mut rhai::Engine) {
    // Otherwise Rhai would not look for these.
    rhai.set_fast_operators(false);
    for (symbol, holds) in COMPARISONS {
        rhai.register_fn(symbol, move |a: FLOAT, b: FLOAT| holds(&a, &b))
            .register_fn(symbol, move |a: FLOAT, b: INT| holds(&a, &(b as FLOAT)))
            .register_fn(symbol, move |a: INT, b: FLOAT| holds(&(a as FLOAT), &b));
    }
}
