// Tells three species of penguin apart by their measurements. Change the file and the columns for your own table.
// The data is palmerpenguins: collected by K. Gorman and the Palmer Station LTER, and released under CC0.
let options = args(#{ epochs: 30 });   // nnscript train.rhai epochs=100

let table = read_csv(`${script_dir()}/penguins.csv`).drop_missing();
let species = table.encode("species");
let x = table.drop(["species"]).to_tensor();
let y = species.ids;

// A fifth of the rows are kept back, to see how the model does on penguins that it has not met.
let order = permutation(x.len());
let test = order[..x.len() / 5];
let train = order[x.len() / 5..];

let scale = Normalization();
scale.adapt(x[train]);
let model = Sequential([
    Input([x.shape[1]]),
    scale,
    Dense(16, #{ activation: "relu" }),
    Dense(species.classes.len(), #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: Adam(0.01), loss: "sparse_categorical_crossentropy", metrics: ["accuracy"] });
model.fit(x[train], y[train], #{ epochs: options.epochs });

let score = model.evaluate(x[test], y[test]);
print(`accuracy on ${test.len()} held-out rows: ${(score.accuracy * 1000).round() / 10}%`);

// load_model brings it back, with the names of its classes.
model.metadata = #{ classes: species.classes };
model.save(`${script_dir()}/model.safetensors`);
