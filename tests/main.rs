//! End-to-end tests, which run the `nnscript` command as a user would. They are one binary, to link once.

mod command;
mod documents;
mod errors;
mod examples;
mod files;
mod harness;
mod memory;
mod models;
mod rhai_traps;
mod tensors;
