//! Exact comparisons of plain numbers. Rhai's own allow for rounding, by arithmetic that makes both
//! `1e30 < inf` and `1e-20 > 0.0` false.
//!
//! Rhai's fast operators skip the search for a function, and with it any replacement of ours. They
//! halve the time of a loop, so they stay on, and the six comparisons are parsed as operators of
//! other names, which Rhai does search for.

use rhai::{Dynamic, FLOAT, INT, ImmutableString, NativeCallContext, Token};

/// That of Rhai's `==` and `!=`.
const EQUALITY_PRECEDENCE: u8 = 90;
/// That of Rhai's `<` and its kin.
const ORDER_PRECEDENCE: u8 = 130;

/// Each symbol, and the name that it is parsed as. The names are identifiers, since only then does
/// Rhai lend the left side: `while queue != []` must not copy the queue.
const NAMES: [(&str, &str); 6] = [
    ("==", "__equal"),
    ("!=", "__not_equal"),
    ("<", "__less"),
    ("<=", "__at_most"),
    (">", "__greater"),
    (">=", "__at_least"),
];

/// What the parser is given in place of `token`.
pub(crate) fn rename(token: Token) -> Token {
    let found = NAMES
        .iter()
        .find(|(symbol, _)| token.is_standard_symbol() && token.literal_syntax() == *symbol);
    match found {
        Some(&(_, name)) => Token::Custom(Box::new(name.into())),
        None => token,
    }
}

/// A message of the parser's, with each comparison as the user wrote it.
pub(crate) fn restore_symbols(message: String) -> String {
    NAMES.iter().fold(message, |message, (symbol, name)| {
        message.replace(name, symbol)
    })
}

pub(crate) fn install(rhai: &mut rhai::Engine) {
    macro_rules! register {
        ($($symbol:tt),*) => {$(
            let symbol = stringify!($symbol);
            let (_, name) = NAMES.into_iter().find(|names| names.0 == symbol).expect("each has a name");
            // Library functions, such as `contains`, call a comparison by its symbol.
            for name in [symbol, name] {
                rhai.register_fn(name, |a: FLOAT, b: FLOAT| a $symbol b)
                    .register_fn(name, |a: FLOAT, b: INT| a $symbol b as FLOAT)
                    .register_fn(name, |a: INT, b: FLOAT| (a as FLOAT) $symbol b);
            }
            rhai.register_fn(name, |a: INT, b: INT| a $symbol b)
                .register_fn(name, |a: ImmutableString, b: ImmutableString| a $symbol b);
        )*};
    }
    register!(==, !=, <, <=, >, >=);

    for (symbol, name) in NAMES {
        let precedence = match symbol {
            "==" | "!=" => EQUALITY_PRECEDENCE,
            _ => ORDER_PRECEDENCE,
        };
        rhai.register_custom_operator(name, precedence)
            .expect("the name is not a keyword");
        // Every other pair of types is for the function that has the symbol as its name.
        let by_symbol = move |context: NativeCallContext, a: &mut Dynamic, mut b: Dynamic| {
            context.call_native_fn_raw(symbol, true, &mut [a, &mut b])
        };
        rhai::FuncRegistration::new(name)
            .with_purity(true)
            .register_into_engine(rhai, by_symbol);
    }
}
