//! The code that works round Rhai's behaviour or depends on its internals.
//!
//! Rhai is pinned to an exact version in `Cargo.toml`. Before raising it, check each entry below,
//! and delete any that Rhai no longer needs. `tests/rhai_traps.rs` tests them from scripts.
//!
//! # [`captured_values`]
//! - A closure shares the variables that it captures, so a recording of it can go stale. All the
//!   closures of a `for` share one loop variable.
//! - We keep a hash of each captured value, and give a layer its own copy of a loop variable.
//! - Internals: that a closure's captures are its first parameters and its curried arguments.
//!
//! # [`closure_cycles`]
//! - Rhai keeps a captured variable in an `Rc`, and never frees a cycle such as `m.f = || m`. It
//!   also keeps the function that each closure compiles to.
//! - We swap each captured cell for one that we track, and empty them all when the run ends. A
//!   session drops the function of a closure that nothing points to.
//! - Internals: the timing of the `on_var` hook, the representation of a shared `Dynamic`,
//!   `GlobalRuntimeState::constants`, `AST::iter_fn_def` and the reference count of a name.
//!
//! # [`comparisons`]
//! - Rhai compares floats with a tolerance, so that `1e-20 > 0.0` and `1e30 < inf` are false.
//! - We parse comparisons as custom operators, which the fast operators cannot bypass, and make them exact.
//! - Internals: `Engine::on_parse_token`, `Token`, and the precedence of the built-in comparisons.
//!
//! # [`conditions`]
//! - Rhai's `filter`, `all`, `==` on arrays and the like take any answer but `true` for `false`.
//! - We replace them with versions that refuse a tensor as an answer.
//! - Internals: `FnPtr::call_raw_with_extra_args`.
//!
//! # [`large_allocations`]
//! - Rhai's `pad`, `blob`, `replace` and `to_json` can ask for any amount of memory in one
//!   operation, which aborts the process. `to_json` also overflows the stack on a closure cycle.
//! - We estimate the size first, refuse what cannot fit, and then call Rhai's own function.
//! - Internals: `Dynamic::is_read_only` and `Dynamic::is_locked`.
//!
//! # [`next_calls`] and [`views`]
//! - Rhai evaluates `table.word[i]` in two steps and cannot share an array, so the first step
//!   would copy the whole column.
//! - We look in the syntax tree for what is done next with a getter's value. If only a part of it
//!   is read, the getter returns a view.
//! - Internals: `AST::walk`, the way `Expr` nests a chain, the position that a getter is called
//!   with, and the names `index$get$`, `index$set$` and `get$..`.
//!
//! # [`sleep_and_exit`]
//! - Rhai's `sleep` cannot be cancelled, and its `exit(1)` counts as success.
//! - We replace both.
//! - Internals: none.
//!
//! # [`sorting`]
//! - Rhai's sorts can panic if the order is not total, and take a comparator's error for a tie.
//! - We replace them with a merge sort that accepts any answers and passes errors on.
//! - Internals: none, but the errors copy Rhai's wording.
//!
//! # [`source_rewriting`]
//! - Rhai locks a captured variable during a method call on it, so a callback of `model.fit(..)`
//!   could not use `model`.
//! - We rewrite such calls before they run, so that the method is called on a copy of the handle.
//! - Internals: `Engine::on_parse_token`, `Token`, and that a closure takes its captures as
//!   parameters.
//!
//! # [`stored_site`]
//! - Rhai calls a closure only with the context of a native call, which is borrowed.
//! - We store the context, for closures that a model or a dataset calls later.
//! - Internals: `NativeCallContextStore`.
//!
//! # [`write_back`]
//! - Rhai assigns `t[0]` back to `t` after a method call on it, which would copy `t`.
//! - We tag the row, and skip the assignment if it is unchanged.
//! - Internals: the position that an indexer is called with, and `Dynamic`'s tag.
//!
//! # Elsewhere
//!
//! Three modules with jobs of their own also use internals:
//! - `bindings::calls::natives` builds `RhaiFunc` values, to choose how arguments are passed.
//! - `runner::imports` reads `Stmt::Import`, and uses `on_missing_function` to call a closure that
//!   was made in another file.
//! - `runner::sources` gives all files one range of line numbers, because a Rhai position does not
//!   name its file.

pub(crate) mod captured_values;
pub(crate) mod closure_cycles;
pub(crate) mod comparisons;
pub(crate) mod conditions;

pub(crate) mod large_allocations;
pub(crate) mod next_calls;
pub(crate) mod sleep_and_exit;
pub(crate) mod sorting;
pub(crate) mod source_rewriting;
pub(crate) mod stored_site;
pub(crate) mod views;
pub(crate) mod write_back;

/// How the names that Rhai gives to closures begin.
pub(crate) const CLOSURE_PREFIX: &str = "anon$";

/// Rhai's name for the function behind `x[i]`.
pub(crate) const INDEXER: &str = "index$get$";
