//! End-to-end tests, which use `nnscript` as a user would. They are one binary, to link once.

mod command;
mod documents;
mod embedding;
mod errors;
mod examples;
mod files;
mod harness;
mod memory;
mod models;
mod rhai_traps;
mod tables;
mod tensors;
