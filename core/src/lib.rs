//! The nnscript tensor engine.
#![no_std]
