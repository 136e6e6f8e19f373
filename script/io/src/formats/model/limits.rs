//! Bounds on an architecture, so that a small file cannot claim minutes of work or gigabytes of
//! memory.

use serde_json::Value as Json;

pub(super) const MAX_JSON_BYTES: usize = 32_000_000;
const MAX_JSON_VALUES: usize = 1_000_000;
pub(super) const MAX_LAYERS: usize = 10_000;
/// Layers and operations, with each use of a nested model written out. Nesting doubles this at no
/// cost in bytes.
pub(super) const MAX_STEPS: usize = 200_000;

pub(super) fn parse(text: &[u8]) -> Result<Json, String> {
    if text.len() > MAX_JSON_BYTES {
        return Err(format!(
            "its description has {} bytes, and the limit is {MAX_JSON_BYTES}",
            text.len()
        ));
    }
    // Every value but the first follows one of these.
    let values = text.iter().filter(|byte| b",[{".contains(byte)).count();
    if values > MAX_JSON_VALUES {
        return Err(format!(
            "its description has about {values} values, and the limit is {MAX_JSON_VALUES}"
        ));
    }
    serde_json::from_slice(text).map_err(|error| match error.to_string() {
        why if why.starts_with("recursion limit") => {
            "its description is nested more than 127 deep".to_owned()
        }
        why => format!("its description is not valid JSON: {why}"),
    })
}

pub(super) fn check_size(layers: usize, steps: usize) -> Result<(), String> {
    if layers > MAX_LAYERS {
        return Err(format!("it has more than {MAX_LAYERS} layers"));
    }
    if steps > MAX_STEPS {
        return Err(format!(
            "with its nested models written out, it has more than {MAX_STEPS} steps"
        ));
    }
    Ok(())
}

/// Measures a model in our own format. What is malformed counts for nothing here, and is refused on
/// loading.
pub(super) fn check_stored(config: &Json) -> Result<(), String> {
    let mut steps = Vec::<usize>::new();
    let mut total = 0usize;
    for layer in config["layers"].as_array().into_iter().flatten() {
        let nodes = layer["nodes"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|node| &node["apply"]);
        let members = layer["members"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|member| &member[1]);
        let wrapped = used_in_options(&layer["options"]);
        let steps_of = |used: &Json| {
            steps
                .get(usize::try_from(used["layer"].as_u64()?).ok()?)
                .copied()
        };
        // A stack that has yet to see an input has members, but no nodes.
        let [by_nodes, by_members] = [nodes.collect::<Vec<_>>(), members.collect()].map(|parts| {
            parts
                .into_iter()
                .map(|used| steps_of(used).unwrap_or(1))
                .fold(0, usize::saturating_add)
        });
        let own = wrapped
            .into_iter()
            .map(|used| steps_of(used).unwrap_or(1))
            .fold(by_nodes.max(by_members), usize::saturating_add);
        steps.push(own.saturating_add(1));
        total = total.saturating_add(own);
        check_size(steps.len(), total)?;
    }
    Ok(())
}

/// The references to layers anywhere in a layer's options, and each node of the programs there.
fn used_in_options(options: &Json) -> Vec<&Json> {
    let mut used = Vec::new();
    let mut pending = vec![options];
    while let Some(value) = pending.pop() {
        match (value, value["program"]["nodes"].as_array()) {
            (_, Some(nodes)) => used.extend(nodes.iter().map(|node| &node["apply"])),
            _ if value["layer"].is_u64() => used.push(value),
            // A custom layer also lists the layers that its programs apply.
            (Json::Object(entries), _) => pending.extend(
                entries
                    .iter()
                    .filter(|(key, _)| *key != "layers")
                    .map(|(_, entry)| entry),
            ),
            (Json::Array(items), _) => pending.extend(items),
            _ => {}
        }
    }
    used
}
