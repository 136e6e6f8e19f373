// Names the species in a new file, with the model that train.rhai saved.
import "features" as features;
let options = args(#{ model: "penguins.safetensors", input: `${script_dir()}/new.csv`, output: "scored.csv" });

let model = load_model(options.model);
let names = model.metadata;
let table = read_csv(options.input);

let chances = model.predict(features::of(table, names.islands));
let species = chances.argmax(-1).to_array().map(|id| names.species[id]);
write_csv(options.output, table.with_column("species", species).with_column("confidence", chances.max(-1)));
print(species);
