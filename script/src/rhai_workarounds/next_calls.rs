//! What a script does next with the value of a property or an index.
//!
//! Rhai evaluates `table.word[i]` in two steps, and an array cannot be shared, so the first step
//! would have to copy the whole column. A getter that knows what the second step is can give a view
//! instead.

use std::collections::BTreeMap;

use rhai::{AST, ASTFlags, ASTNode, Expr, ImmutableString, Position};

use super::INDEXER;

/// For each getter in a chain, by the position that Rhai calls it with, the function that is called
/// on its value.
pub(crate) type NextCalls = BTreeMap<Position, ImmutableString>;

pub(crate) fn next_calls(ast: &AST) -> NextCalls {
    let mut calls = NextCalls::new();
    ast.walk(&mut |path| {
        if let Some(ASTNode::Expr(expr)) = path.last() {
            note_link(expr, &mut calls);
        }
        true
    });
    // Columns stop counting at the largest that Rhai can hold, so from there on a position names no
    // one getter.
    calls.retain(|position, _| {
        position
            .position()
            .is_some_and(|column| column < usize::from(u16::MAX))
    });
    calls
}

/// Rhai nests a chain to the right: `a[i].b[j]` is `Index(a, Dot(i, Index(b, j)))`.
fn note_link(expr: &Expr, calls: &mut NextCalls) {
    match expr {
        // The flag marks `a[b[c]]`, in which the inner brackets are not part of the chain.
        Expr::Index(link, flags, brackets) if !flags.contains(ASTFlags::BREAK) => {
            calls.extend(function_of(&link.rhs).map(|function| (*brackets, function)));
        }
        Expr::Dot(link, _, dot) => {
            if let Expr::Index(next, ..) | Expr::Dot(next, ..) = &link.rhs
                && let Expr::Property(_, name) = next.lhs
                && let Some(function) = function_of(&link.rhs)
            {
                // A property with no getter is read with the indexer, which is given the position
                // of the dot.
                calls.insert(*dot, function.clone());
                calls.insert(name, function);
            }
        }
        _ => {}
    }
}

/// The function that one link of a chain calls.
fn function_of(link: &Expr) -> Option<ImmutableString> {
    let member = match link {
        Expr::Index(..) => return Some(INDEXER.into()),
        Expr::Dot(link, ..) => match &link.rhs {
            Expr::Index(rest, ..) | Expr::Dot(rest, ..) => &rest.lhs,
            last => last,
        },
        _ => return None,
    };
    match member {
        Expr::MethodCall(call, _) => Some(call.name.clone()),
        Expr::Property(property, _) => {
            let ((getter, _), ..) = &**property;
            Some(getter.clone())
        }
        _ => None,
    }
}
