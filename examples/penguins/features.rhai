// What the model sees of a penguin. Training and scoring share it, so that they cannot drift apart.

fn measurements() { ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"] }

/// The measurements, and the island as one-hot columns in the order of `islands`.
fn of(table, islands) {
    let island = table.encode("island", #{ classes: islands }).ids;
    concatenate([table.select(measurements()).to_tensor(), one_hot(island, islands.len())], 1)
}
