//! The names that a file uses for its variables.

use std::collections::BTreeSet;

use rhai::{Position, Token};

#[derive(Default)]
pub(super) struct Variables {
    /// With `let`, `const` or `for`.
    pub declared: BTreeSet<String>,
    pub of_loops: BTreeSet<String>,
    pub assigned: BTreeSet<String>,
}

impl Variables {
    pub fn of(tokens: &[(Token, Position)]) -> Self {
        let mut variables = Self::default();
        let mut is_in_loop_head = false;
        let mut before = &Token::EOF;
        for pair in tokens.windows(2) {
            let token = &pair[0].0;
            let next = &pair[1].0;
            match token {
                Token::For => is_in_loop_head = true,
                Token::In => is_in_loop_head = false,
                Token::Identifier(name) if is_in_loop_head => {
                    variables.of_loops.insert(name.to_string());
                    variables.declared.insert(name.to_string());
                }
                Token::Identifier(name) if matches!(before, Token::Let | Token::Const) => {
                    variables.declared.insert(name.to_string());
                }
                Token::Identifier(name)
                    if *before != Token::Period
                        && (*next == Token::Equals || next.is_op_assignment()) =>
                {
                    variables.assigned.insert(name.to_string());
                }
                _ => {}
            }
            before = token;
        }
        variables
    }
}
