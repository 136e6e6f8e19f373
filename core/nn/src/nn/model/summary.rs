//! A model as a table of its layers.

use alloc::{
    collections::BTreeSet,
    format,
    string::{String, ToString},
    vec,
};
use core::fmt::Write;

use super::Model;
use crate::{Result, ext::Bytes, nn::layer::weights::count};

impl Model {
    /// Its layers with their output shapes and parameter counts, and the totals.
    pub(crate) fn layer_table(&self) -> Result<String> {
        let network = self.network();
        let graph = network.graph()?;
        let mut rows = vec![["Layer (type)", "Output shape", "Params"].map(String::from)];
        let mut seen = BTreeSet::new();
        let inputs = self
            .layers()
            .into_iter()
            .take_while(|layer| layer.class_name() == "InputLayer");
        for (layer, output) in inputs
            .zip(graph.input_types().map(|ty| ty.spec()))
            .chain(graph.layers())
        {
            let params = if seen.insert(layer.identity()) {
                grouped(layer.count_params())
            } else {
                "shared".into()
            };
            let name = format!(
                "{} ({})",
                network.name_of(&layer).escape_debug(),
                layer.class_name()
            );
            rows.push([name, output.shape.to_string(), params]);
        }

        let [a, b, c] = [0, 1, 2].map(|column| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        });
        let rule = "-".repeat(a + b + c + 6);
        let mut text = format!("Model: {:?}\n", self.name());
        for (index, [name, shape, params]) in rows.iter().enumerate() {
            let _ = writeln!(text, "{name:<a$}   {shape:<b$}   {params:>c$}");
            if index == 0 {
                let _ = writeln!(text, "{rule}");
            }
        }
        text += &rule;
        let total = self.count_params();
        let trainable = count(&self.trainable_weights());
        for (label, params) in [
            ("Total", total),
            ("Trainable", trainable),
            ("Non-trainable", total - trainable),
        ] {
            let _ = write!(
                text,
                "\n{label} params: {} ({})",
                grouped(params),
                Bytes(params.saturating_mul(4))
            );
        }
        Ok(text)
    }
}

/// `1234567` as `1,234,567`.
fn grouped(number: usize) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}
