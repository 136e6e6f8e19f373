//! Lets a callback use the model that is being fitted.
//!
//! Rhai locks a captured variable for the length of a method call on it, so a closure that
//! `model.fit(..)` calls could not touch `model`. A model is a handle, so calling the method on a
//! copy comes to the same: before it runs, the script is rewritten to
//! `unlocked_model(model).fit(..)`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use rhai::{AST, Dynamic, EvalAltResult, Position, Token};

/// The methods that can call back into the script.
const METHODS: [&str; 5] = ["compile", "fit", "train_on_batch", "evaluate", "predict"];
/// Those that can in a script that has one of these names.
const METHODS_OF_OWN_CODE: [&str; 3] = ["apply", "plan", "plan_fit"];
const OWN_CODE: [&str; 2] = ["jit", "Layer"];

const OPENING: &str = "unlocked_model(";

/// Text to put before the character at a line and column of the original, both counted from 1.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Insertion {
    line: usize,
    column: usize,
    text: &'static str,
}

type TokenList = Vec<(Token, Position)>;

/// Listens to the parser, since only it can tell code from the text of strings and comments.
#[derive(Clone, Default)]
pub(crate) struct Tokens(Rc<RefCell<Option<TokenList>>>);

impl Tokens {
    pub fn install(&self, rhai: &mut rhai::Engine) {
        let tokens = self.clone();
        #[allow(deprecated, reason = "Rhai marks its volatile API so")]
        rhai.on_parse_token(move |token, position, _| {
            if let Some(list) = tokens.0.borrow_mut().as_mut() {
                list.push((token.clone(), position));
            }
            // Rhai takes one such hook.
            super::comparisons::rename(token)
        });
        rhai.register_fn(
            OPENING.trim_end_matches('('),
            |receiver: Dynamic| -> Result<_, Box<EvalAltResult>> {
                if receiver.is_map() {
                    // A method would change the copy, and the change would be lost.
                    return Err(
                        "a captured map from another file cannot have a method named like this \
                         one of a model's\n\
                         help: give the method another name"
                            .into(),
                    );
                }
                Ok(receiver)
            },
        );
    }

    pub fn record<T>(&self, parse: impl FnOnce() -> T) -> (T, TokenList) {
        self.0.replace(Some(Vec::new()));
        (parse(), self.0.take().unwrap_or_default())
    }
}

/// Where to wrap receivers, in order. Only those that start at a captured variable need it.
pub(crate) fn plan(ast: &AST, tokens: &[(Token, Position)], lines_before: usize) -> Vec<Insertion> {
    // A closure takes what it captures as parameters.
    let closures = ast
        .iter_functions()
        .filter(|function| function.name.starts_with(super::CLOSURE_PREFIX));
    let captured: BTreeSet<&str> = closures.flat_map(|closure| closure.params).collect();
    let has_own_code = tokens.iter().any(
        |(token, _)| matches!(token, Token::Identifier(name) if OWN_CODE.contains(&name.as_str())),
    );
    let methods: Vec<&str> = METHODS
        .into_iter()
        .chain(METHODS_OF_OWN_CODE.into_iter().filter(|_| has_own_code))
        .filter(|method| !defines(tokens, method))
        .collect();
    let closures = closure_variables(tokens);
    let insertion = |at: usize, text| {
        let position = tokens[at].1;
        // Columns stop counting at the largest that Rhai can hold.
        let column = position
            .position()
            .filter(|&column| column < usize::from(u16::MAX))?;
        Some(Insertion {
            line: position.line()? - lines_before,
            column,
            text,
        })
    };

    let mut insertions = Vec::new();
    for (dot, window) in tokens.windows(3).enumerate() {
        if let [
            (Token::Period | Token::Elvis, _),
            (Token::Identifier(method) | Token::Reserved(method), _),
            (Token::LeftParen | Token::Unit, _),
        ] = window
            && let Some((root, variable)) = root_variable(&tokens[..dot])
            && captured.contains(variable)
            && (methods.contains(&method.as_str())
                || (method.as_str() == "call" && root + 1 == dot && closures.contains(variable)))
            && let (Some(opening), Some(closing)) = (insertion(root, OPENING), insertion(dot, ")"))
        {
            insertions.extend([opening, closing]);
        }
    }
    insertions.sort();
    insertions
}

/// The variables that are declared as closures. One may be called again while it runs, as in nested
/// derivatives.
fn closure_variables(tokens: &[(Token, Position)]) -> BTreeSet<&str> {
    let declared = tokens.windows(4).filter_map(|window| match window {
        [
            (Token::Let, _),
            (Token::Identifier(name), _),
            (Token::Equals, _),
            (Token::Pipe | Token::Or, _),
        ] => Some(name.as_str()),
        _ => None,
    });
    declared.collect()
}

/// Whether the script has a method of its own by this name, which may need to change its receiver.
fn defines(tokens: &[(Token, Position)], method: &str) -> bool {
    tokens.windows(3).any(|window| match window {
        [(Token::Fn, _), (Token::Identifier(name), _), _]
        | [_, (Token::Identifier(name), _), (Token::Colon, _)]
        | [
            (Token::Period, _),
            (Token::Identifier(name), _),
            (Token::Equals, _),
        ] => name.as_str() == method,
        _ => false,
    })
}

/// The variable at the start of the chain that `tokens` end with, such as `runs` in
/// `runs[0].model`.
fn root_variable(tokens: &[(Token, Position)]) -> Option<(usize, &str)> {
    let mut depth = 0usize;
    for (at, (token, _)) in tokens.iter().enumerate().rev() {
        let before = at.checked_sub(1).map(|before| &tokens[before].0);
        let is_member = matches!(before, Some(Token::Period | Token::Elvis));
        match token {
            Token::RightParen | Token::RightBracket => depth += 1,
            Token::LeftParen | Token::LeftBracket | Token::QuestionBracket => {
                depth = depth.checked_sub(1)?
            }
            _ if depth > 0 || is_member => {}
            Token::Period | Token::Elvis | Token::Unit => {}
            Token::Identifier(name) => {
                let is_call = matches!(
                    tokens.get(at + 1),
                    Some((Token::LeftParen | Token::Unit, _))
                );
                return (!is_call && before != Some(&Token::DoubleColon))
                    .then_some((at, name.as_str()));
            }
            _ => return None,
        }
    }
    None
}

pub(crate) fn apply(insertions: &[Insertion], text: &str) -> String {
    let mut pending = insertions.iter().peekable();
    let mut rewritten = String::new();
    for (line, characters) in (1..).zip(text.split_inclusive('\n')) {
        for (column, character) in (1..).zip(characters.chars()) {
            while let Some(insertion) =
                pending.next_if(|next| (next.line, next.column) == (line, column))
            {
                rewritten += insertion.text;
            }
            rewritten.push(character);
        }
    }
    rewritten
}

/// The column that the user wrote, for one in the rewritten text.
pub(crate) fn original_column(insertions: &[Insertion], line: usize, mut column: usize) -> usize {
    for insertion in insertions.iter().filter(|insertion| insertion.line == line) {
        if column > insertion.column {
            column = column
                .saturating_sub(insertion.text.len())
                .max(insertion.column);
        }
    }
    column
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(script: &str) -> String {
        let mut rhai = rhai::Engine::new_raw();
        let tokens = Tokens::default();
        tokens.install(&mut rhai);
        let text = format!("let m; let f = || m;\n{script}");
        let (ast, tokens) = tokens.record(|| rhai.compile(&text));
        let result = apply(&plan(&ast.unwrap(), &tokens, 0), &text);
        result.split_once('\n').unwrap().1.replace(OPENING, "U(")
    }

    #[test]
    fn the_whole_receiver_is_wrapped() {
        assert_eq!(rewritten("m.fit(x)"), "U(m).fit(x)");
        assert_eq!(
            rewritten("f.call(|| f.call())"),
            "U(f).call(|| U(f).call())"
        );
        assert_eq!(
            rewritten("\"é\" + m[g(1)].net\n  .fit(x)"),
            "\"é\" + U(m[g(1)].net\n  ).fit(x)"
        );
        assert_eq!(
            rewritten("m.pop().fit(m.predict(x))"),
            "U(m.pop()).fit(U(m).predict(x))"
        );
        assert_eq!(
            rewritten("`m.fit( ${m.evaluate(x)}`"),
            "`m.fit( ${U(m).evaluate(x)}`"
        );
    }

    #[test]
    fn what_holds_no_lock_is_left_alone() {
        for script in [
            "other.fit(x)",
            "m.call(f)",
            "m(1).fit(x)",
            "\"m.fit(x)\" // m.fit(x)",
            "m.fitted(x)",
            "[m][0].fit(x)",
        ] {
            assert_eq!(rewritten(script), script);
        }
    }

    #[test]
    fn a_method_of_the_scripts_own_keeps_its_receiver() {
        for script in [
            "fn fit(x) { this += x } m.fit(1)",
            "m = #{ fit: |x| x }; m.fit(1)",
        ] {
            assert_eq!(rewritten(script), script);
        }
    }
}
