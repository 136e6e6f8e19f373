//! The PTX that nvcc made of the hand-written kernels, and finding things in it.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::Source;

macro_rules! modules {
    ($($name:literal),+) => { [$(include_str!(concat!("../../ptx/", $name, ".ptx"))),+] };
}

static MODULES: [&str; 12] = modules![
    "functions",
    "fusion",
    "reduce",
    "movement",
    "softmax",
    "random",
    "attention",
    "recurrent",
    "window",
    "sort",
    "matmul",
    "tensor_cores"
];

/// The text after the first `start`, up to the next `end`.
fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// Only the outermost braces of a kernel or a function are at the start of a line.
fn body_in(definition: &str) -> Option<&str> {
    between(definition, "\n{\n", "\n}")
}

pub fn kernel(name: &str) -> Source {
    let heading = format!(".entry {name}(");
    let find = |module: &'static str| {
        let (_, definition) = module.split_once(&heading)?;
        Some(Source {
            name: name.into(),
            target: between(module, "\n.target ", "\n")?,
            argument_bytes: between(definition, "[", "]")?.parse().ok()?,
            bounds: between(definition, ")\n", "{")?,
            body: body_in(definition)?.into(),
        })
    };
    MODULES
        .into_iter()
        .find_map(find)
        .expect("every kernel that is launched has its PTX")
}

/// The body of a function of `functions.cu`.
pub fn piece(name: &str) -> &'static str {
    let definition = MODULES[0].split_once(&format!(" {name}("));
    definition
        .and_then(|(_, definition)| body_in(definition))
        .expect("functions.cu has every function and type")
}

/// The declarations of the variables outside any kernel that `body` names.
pub fn variables_in(body: &str) -> String {
    static DECLARATIONS: LazyLock<BTreeSet<&str>> = LazyLock::new(|| {
        let is_variable = |line: &&str| {
            [".global ", ".shared ", ".extern "]
                .iter()
                .any(|kind| line.starts_with(kind))
        };
        let preambles = MODULES
            .into_iter()
            .filter_map(|module| Some(module.split_once(".visible ")?.0));
        preambles.flat_map(str::lines).filter(is_variable).collect()
    });
    let is_named =
        |line: &&&str| between(line, ".b8 ", "[").is_some_and(|name| body.contains(name));
    DECLARATIONS
        .iter()
        .filter(is_named)
        .map(|line| format!("{line}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_is_cut_out_whole_and_calls_nothing() {
        let definitions = MODULES
            .into_iter()
            .flat_map(|module| module.split(".entry ").skip(1));
        let names =
            Vec::from_iter(definitions.map(|definition| definition.split_once('(').unwrap().0));
        assert!(names.contains(&"take"));
        for name in names {
            let source = kernel(name);
            let text = source.module();
            assert_eq!(text.matches(".entry ").count(), 1, "{name}");
            assert_eq!(
                text.matches('{').count(),
                text.matches('}').count(),
                "{name}"
            );
            assert!(
                !text.contains("call.uni") && text.contains("\tret;"),
                "{name}"
            );
            assert!(
                source.argument_bytes <= crate::launch::MAX_ARGUMENT_BYTES,
                "{name}"
            );
        }
    }

    #[test]
    fn no_kernel_adds_floats_atomically() {
        let words = MODULES.into_iter().flat_map(str::split_whitespace);
        let atomics: Vec<_> = words
            .filter(|word| word.starts_with("atom.") || word.starts_with("red."))
            .collect();
        assert!(
            !atomics.is_empty() && atomics.iter().all(|atomic| !atomic.contains(".f")),
            "{atomics:?}"
        );
    }
}
