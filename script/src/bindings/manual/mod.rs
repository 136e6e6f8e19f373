//! Help at the keyboard, written from the same declarations as the reference page.

mod reference;

use std::collections::{BTreeMap, BTreeSet};

use nnscript_io::names;
use nnscript_nn::binding::{Class, Parameter, classes};

pub use self::reference::reference;
use super::calls::hints;
use super::calls::registry::Function;
use super::sections;

/// A function, a method, a property or a class.
struct Entry {
    section: String,
    name: String,
    usage: String,
    /// What it does, and then a class's parameters.
    text: String,
    /// Those that may be given by position, of which the first `required` must be.
    parameters: Vec<String>,
    required: usize,
}

impl Entry {
    fn of_function(section: &str, function: &Function) -> Self {
        let usage = function.parsed();
        let positional = &usage.parameters[..usage.positional];
        Self {
            section: section.to_owned(),
            name: function.receiver_and_name().1.to_owned(),
            usage: function.usage.to_string(),
            text: function.doc.to_string(),
            parameters: positional
                .iter()
                .map(|parameter| parameter.name.clone())
                .collect(),
            required: positional
                .iter()
                .filter(|parameter| parameter.default.is_none())
                .count(),
        }
    }

    fn of_class(class: &Class) -> Self {
        let mut text = format!("{}\n", class.doc);
        for Parameter {
            name, doc, default, ..
        } in class.parameters.iter().chain(class.common)
        {
            let default = default
                .map(|default| format!(" = {}", default()))
                .unwrap_or_default();
            text += &format!("\n- `{name}{default}`: {doc}");
        }
        if !class.unimplemented.is_empty() {
            text += &format!("\n\nNot implemented: {}.", class.unimplemented.join(", "));
        }
        let positional = class.parameters.iter().take(class.positional);
        let (initial, rest) = class.family.split_at(1);
        Self {
            section: format!("{}{rest} classes", initial.to_uppercase()),
            name: class.name.to_owned(),
            usage: class.usage(),
            text: text.trim_end().to_owned(),
            parameters: positional
                .clone()
                .map(|parameter| parameter.name.to_owned())
                .collect(),
            required: positional
                .filter(|parameter| parameter.default.is_none())
                .count(),
        }
    }

    /// Its declarations for an editor: one for each number of arguments, with the options and
    /// without.
    fn declare(&self, name: &str) -> String {
        let comment: String = format!("`{}`\n\n{}", self.usage, self.text)
            .trim_end()
            .lines()
            .map(|line| format!("/// {line}").trim_end().to_owned() + "\n")
            .collect();
        let typed: Vec<String> = self
            .parameters
            .iter()
            .map(|name| format!("{name}: ?"))
            .collect();
        if !self.usage.contains('(') {
            return format!("\n{comment}fn get {name}({}) -> ?;\n", typed.join(", "));
        }
        let options = self.usage.contains("#{").then(|| "options: Map".to_owned());
        let mut lists = BTreeMap::new();
        for count in self.required..=typed.len() {
            lists
                .entry(count + 1)
                .or_insert_with(|| [&typed[..count], options.as_slice()].concat());
            lists.insert(count, typed[..count].to_vec());
        }
        let lists = lists
            .into_iter()
            .filter(|(count, list)| list.len() == *count);
        lists
            .map(|(_, list)| format!("\n{comment}fn {name}({}) -> ?;\n", list.join(", ")))
            .collect()
    }
}

fn entries() -> Vec<Entry> {
    let functions = sections().into_iter().flat_map(|(section, functions)| {
        functions
            .into_iter()
            .map(move |function| Entry::of_function(section, &function))
    });
    functions.chain(classes().map(Entry::of_class)).collect()
}

/// Every name, and whether it follows a dot.
pub fn names() -> BTreeSet<(String, bool)> {
    let follows_dot = |usage: &str| {
        usage
            .split('(')
            .next()
            .is_some_and(|head| head.contains('.'))
    };
    entries()
        .into_iter()
        .map(|entry| (entry.name, follows_dot(&entry.usage)))
        .collect()
}

/// The names, a section at a time.
pub fn contents() -> String {
    let section = |entries: &[Entry]| {
        let names: Vec<&str> = entries.iter().map(|entry| entry.name.as_str()).collect();
        format!("{}\n  {}", entries[0].section, names.join(", "))
    };
    entries()
        .chunk_by(|a, b| a.section == b.section)
        .map(section)
        .collect::<Vec<_>>()
        .join("\n\n")
}

/// The usage and description of all that is called `wanted`, as in `Dense`, `fit` or `model.fit`;
/// or why not.
pub fn look_up(wanted: &str) -> Result<String, String> {
    let entries = entries();
    let name = wanted
        .rsplit('.')
        .next()
        .unwrap_or_default()
        .trim_end_matches("()");
    let has_exact = entries.iter().any(|entry| entry.name == name);
    let is_wanted = |entry: &&Entry| {
        if has_exact {
            entry.name == name
        } else {
            names::same_name(entry.name.rsplit("::").next().unwrap_or_default(), name)
        }
    };
    let describe = |entry: &Entry| {
        format!("{}\n\n{}", entry.usage, entry.text)
            .trim_end()
            .to_owned()
    };
    let found: Vec<String> = entries.iter().filter(is_wanted).map(describe).collect();
    if !found.is_empty() {
        return Ok(found.join("\n\n"));
    }
    Err(hints::explain(name).unwrap_or_else(|| {
        let help = match names::nearest(name, entries.iter().map(|entry| entry.name.as_str())) {
            Some(nearest) => format!("did you mean {nearest}?"),
            None => "nnscript doc lists every name".to_owned(),
        };
        format!("nothing is called {}\nhelp: {help}", names::quoted(wanted))
    }))
}

/// A Rhai definition file, from which editors complete names and show help.
pub fn definitions() -> String {
    let mut modules = BTreeMap::<String, String>::new();
    for entry in entries() {
        let (module, name) = entry.name.split_once("::").unwrap_or(("", &entry.name));
        *modules.entry(module.to_owned()).or_default() += &entry.declare(name);
    }
    let text = |(module, text): (String, String)| match module.as_str() {
        "" => format!("module static;\n\nconst inf: float;\nconst nan: float;\n{text}"),
        _ => format!("\nmodule {module} {{{text}}}\n"),
    };
    modules.into_iter().map(text).collect()
}
