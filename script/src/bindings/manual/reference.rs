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
        page += &format!("\n### {}{rest} classes\n\n", initial.to_uppercase());
        let links = family
            .iter()
            .map(|class| format!("[{}](#{})", class.name, class.name.to_lowercase()));
        page += &(links.collect::<Vec<_>>().join(",\n") + ".\n");
        if !family[0].common.is_empty() {
            page += "\nEach of them also takes these options:\n";
            page += &parameters(family[0].common);
        }
        for class in family {
            page += &format!(
                "\n#### {}\n\n`{}`\n\n{}\n",
                class.name,
                class.usage(),
                class.doc
            );
            page += &parameters(class.parameters);
        }
    }
    page
}

fn parameters(parameters: &[Parameter]) -> String {
    if parameters.is_empty() {
        return String::new();
    }
    let mut table = String::from("\n| Parameter | Default | Meaning |\n|---|---|---|\n");
    for Parameter {
        name, doc, default, ..
    } in parameters
    {
        let default = default.map_or("required".to_owned(), |default| format!("`{}`", default()));
        table += &row(&[&format!("`{name}`"), &default, doc]);
    }
    table
}

fn row(cells: &[&str]) -> String {
    cells
        .iter()
        .map(|cell| format!("| {} ", cell.replace('|', "\\|")))
        .collect::<String>()
        + "|\n"
}
