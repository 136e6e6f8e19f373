//! The committed PTX. Each kernel is cut out and loaded when first needed, because the driver
//! compiles all of a module before it runs any of it.

use std::ops::Range;

macro_rules! modules {
    ($($name:literal),+) => { [$(include_str!(concat!("../ptx/", $name, ".ptx"))),+] };
}

static MODULES: [&str; 11] = modules![
    "attention",
    "fusion",
    "reduce",
    "movement",
    "softmax",
    "random",
    "recurrent",
    "window",
    "sort",
    "matmul",
    "tensor_cores"
];

const ENTRY: &str = ".visible .entry ";

/// A module with one kernel.
pub struct Extract {
    pub text: String,
    /// The size of the kernel's one argument.
    pub argument_bytes: usize,
}

/// Each kernel of a module, and where its text is. Only a function's last brace is at the start of
/// a line.
fn entries(module: &str) -> impl Iterator<Item = (&str, Range<usize>)> {
    module.match_indices(ENTRY).filter_map(|(start, _)| {
        let rest = &module[start..];
        Some((
            &rest[ENTRY.len()..rest.find('(')?],
            start..start + rest.find("\n}")? + 2,
        ))
    })
}

/// The module that has kernel `name`, less its other kernels.
pub fn extract(name: &str) -> Option<Extract> {
    let heading = format!("{ENTRY}{name}(");
    let module = MODULES
        .into_iter()
        .find(|module| module.contains(&heading))?;
    let mut text = String::new();
    let mut done = 0;
    for (_, place) in entries(module).filter(|&(other, _)| other != name) {
        text += &module[done..place.start];
        done = place.end;
    }
    text += &module[done..];
    let argument_bytes = text
        .split_once(&format!(" {name}_param_0["))?
        .1
        .split_once(']')?
        .0
        .parse()
        .ok()?;
    Some(Extract {
        text,
        argument_bytes,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_is_cut_out_whole_and_alone() {
        for (name, _) in MODULES.into_iter().flat_map(entries) {
            let Extract {
                text,
                argument_bytes,
            } = extract(name).unwrap();
            assert_eq!(
                entries(&text).map(|(name, _)| name).collect::<Vec<_>>(),
                [name]
            );
            assert_eq!(
                text.matches('{').count(),
                text.matches('}').count(),
                "{name}"
            );
            assert!(
                argument_bytes <= crate::launch::MAX_ARGUMENT_BYTES,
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
            !atomics.is_empty() && atomics.iter().all(|atomic| atomic.ends_with("cas.b32")),
            "{atomics:?}"
        );
    }
}
