//! The reference page, written from the same declarations that check a call's arguments.

use nnscript_nn::binding::{Class, Parameter, classes};

use crate::bindings::sections;

/// Every function and class that a script can use, as Markdown.
pub fn reference() -> String {
    let mut page = String::new();
    for (heading, functions) in sections() {
        page += &format!("\n### {heading}\n\n");
        if functions.iter().all(|function| function.doc.is_empty()) {
            let usages: Vec<String> = functions
                .iter()
                .map(|function| format!("`{}`", function.usage))
                .collect();
            page += &(usages.join(", ") + "\n");
            continue;
        }
        page += "| | |\n|---|---|\n";
        page.extend(
            functions
                .iter()
                .map(|function| row(&[&format!("`{}`", function.usage), &function.doc])),
        );
    }
    let classes: Vec<&Class> = classes().collect();
    for family in classes.chunk_by(|a, b| a.family == b.family) {
        let (initial, rest) = family[0].family.split_at(1);
        page += &format!(
            "\n### {}{rest} classes\n\n| | | Parameters |\n|---|---|---|\n",
            initial.to_uppercase()
        );
        for class in family {
            page += &row(&[
                &format!("`{}`", class.name),
                class.doc,
                &parameters(class.parameters),
            ]);
        }
        if !family[0].common.is_empty() {
            page += &row(&["each of them", "", &parameters(family[0].common)]);
        }
    }
    page
}

fn parameters(parameters: &[Parameter]) -> String {
    let lines = parameters.iter().map(
        |Parameter {
             name, doc, default, ..
         }| match default {
            Some(default) => format!("`{name} = {}`: {doc}", default()),
            None => format!("`{name}`: {doc}"),
        },
    );
    lines.collect::<Vec<_>>().join("<br>")
}

fn row(cells: &[&str]) -> String {
    cells
        .iter()
        .map(|cell| format!("| {} ", cell.replace('|', "\\|")))
        .collect::<String>()
        + "|\n"
}
