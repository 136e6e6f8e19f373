//! End-to-end tests, which use `nnscript` as a user would. They are one binary, to link once.

mod arrays;
mod backup;
mod cluster;
mod command;
mod csv;
mod custom;
mod documents;
mod embedding;
mod errors;
mod examples;
mod exchange;
mod files;
mod gpu;
mod harness;
mod images;
mod leaks;
mod memory;
mod models;
mod numbers;
mod planning;
mod profile;
mod rhai_traps;
mod saving;
mod search;
mod tables;
mod tensors;
