//! End-to-end tests, which use `nnscript` as a user would. They are one binary, to link once.

mod command;
mod custom;
mod documents;
mod embedding;
mod errors;
mod examples;
mod files;
mod harness;
mod memory;
mod models;
mod rhai_traps;
mod saving;
mod tables;
mod tensors;
