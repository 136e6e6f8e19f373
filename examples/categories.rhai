// Predicts a penguin's sex from a table with text and numbers. Each column's encoding is a layer of the model, so
// the saved model takes a table's rows as they are.
let table = read_csv(`${script_dir()}/data/penguins.csv`).drop_missing();
table = table[permutation(table.len())];
let sexes = table.encode("sex");
let training = table[80..];

let inputs = [];
let features = [];
let columns = #{
    species: StringLookup(#{ output_mode: "one_hot" }),
    island: StringLookup(#{ output_mode: "one_hot" }),
    flipper_length_mm: Discretization(#{ num_bins: 5, output_mode: "one_hot" }),
    bill_length_mm: Normalization(#{ axis: () }),
    bill_depth_mm: Normalization(#{ axis: () }),
    body_mass_g: Normalization(#{ axis: () }),
};
for name in columns.keys() {
    let dtype = if name in ["species", "island"] { "string" } else { "float32" };
    let input = Input([1], #{ name: name, dtype: dtype });
    columns[name].adapt(training[name]);
    inputs.push(input);
    features.push(columns[name].apply(input));
}
let head = Sequential([Concatenate(), Dense(16, "relu"), Dense(1, "sigmoid")]);
let model = Model(inputs, head.apply(features));
model.compile(#{
    optimizer: Adam(0.01),
    loss: "binary_crossentropy",
    metrics: ["accuracy", F1Score(#{ threshold: 0.5 })],
});
model.fit(training, sexes.ids[80..], #{ epochs: 30, verbose: 0 });

let score = model.evaluate(table[..80], sexes.ids[..80]);
print(score);
assert(score.accuracy > 0.8, "the model should do far better than a guess");

// An island that it has never seen gets the id for unknown words.
let penguin = Table(#{
    species: ["Gentoo"], island: ["Anvers"], flipper_length_mm: [228],
    bill_length_mm: [51.0], bill_depth_mm: [16.2], body_mass_g: [5800],
});
print(sexes.classes[model.predict(penguin).round().item().to_int()]);
