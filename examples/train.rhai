// Reads 8×8 handwritten digits from a CSV file, trains a small network on four fifths of them, and scores it
// on the rest.
let options = args(#{ epochs: 30 });

let table = read_csv(`${script_dir()}/data/digits.csv`);
let x = table.drop(["digit"]).to_tensor().reshape([-1, 8, 8, 1]) / 16;
let y = table["digit"];

let order = permutation(x.len());
let test = order[..x.len() / 5];
let train = order[x.len() / 5..];

let model = Sequential([
    Input([8, 8, 1]),
    Conv2D(16, [3, 3], #{ padding: "same", activation: "relu" }),
    Conv2D(32, [3, 3], #{ padding: "same", activation: "relu" }),
    MaxPooling2D([2, 2]),
    Flatten(),
    Dropout(0.4),
    Dense(10, #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: Adam(0.003), loss: "sparse_categorical_crossentropy", metrics: ["accuracy"] });
model.summary();
model.fit(x[train], y[train], #{ epochs: options.epochs, batch_size: 32 });

let score = model.evaluate(x[test], y[test]);
print(`accuracy on ${test.len()} held-out rows: ${(score.accuracy * 1000).round() / 10}%`);
