//! The PTX of each kernel, in a module of its own, since the driver compiles all of a module before it runs any.
//!
//! ```text
//! kernels/*.cu --nvcc--> ptx/*.ptx --+--> a hand-written kernel, cut out
//!                                    +--> the same, with a fusion where it hands over its results
//!                                    +--> a fusion on its own, from the pieces in functions.ptx
//!                                         .. and any small ones of those, merged into one
//! ```
//!
//! Sizes, addresses and constants are all arguments, so one module serves every model with the same structure.

mod committed;
mod fusion;
pub mod merged;

pub use fusion::{Input, Operation, Structure};

/// Everything that a kernel's code depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Kernel {
    Written(String),
    Fused(Structure),
    /// The fusion's arguments follow the kernel's own.
    WithEpilogue(String, Structure),
    /// With the size of its argument.
    Merged(Vec<Kernel>, usize),
}

impl Kernel {
    pub fn name(&self) -> &str {
        match self {
            Self::Written(name) | Self::WithEpilogue(name, _) => name,
            Self::Fused(structure) if structure.is_long => "fusion_long",
            Self::Fused(_) => "fusion",
            Self::Merged(..) => "merged",
        }
    }

    pub fn source(&self) -> Source {
        match self {
            Self::Written(name) => committed::kernel(name),
            Self::Fused(structure) => structure.on_its_own(self.name()),
            Self::WithEpilogue(name, structure) => structure.as_epilogue(committed::kernel(name)),
            Self::Merged(kernels, bytes) => merged::source(self.name(), kernels, *bytes),
        }
    }
}

/// A kernel, in the parts that can be rearranged.
pub struct Source {
    name: String,
    /// Such as `sm_50`.
    target: &'static str,
    /// The size of its one argument.
    pub argument_bytes: usize,
    /// Its directives about threads and blocks.
    bounds: &'static str,
    /// What lies between its braces.
    body: String,
}

impl Source {
    /// What PTX calls its argument.
    fn parameter(&self) -> String {
        format!("{}_param_0", self.name)
    }

    pub fn module(&self) -> String {
        let Self {
            name,
            target,
            argument_bytes,
            bounds,
            body,
        } = self;
        let variables = committed::variables_in(body);
        let parameter = self.parameter();
        format!(
            ".version 8.0\n.target {target}\n.address_size 64\n\n{variables}\n\
             .visible .entry {name}(\n\t.param .align 8 .b8 {parameter}[{argument_bytes}]\n)\n{bounds}{{\n{body}\n}}\n"
        )
    }
}

/// `body` as a block inside another kernel, which goes on at the label `next` when it is done. Its registers and
/// labels are private to the block.
fn inlined(body: &str, next: &str) -> String {
    format!(
        "\t{{\n{}\n\t}}\n",
        body.replace("\tret;", &format!("\tbra {next};"))
    )
}
