import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3, #{ activation: "softmax" }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "sparse_categorical_crossentropy", metrics: [SparseCategoricalAccuracy(#{ name: "right" }), SparseTopKCategoricalAccuracy(2), SparseCategoricalCrossentropy()] });
check::against_keras(model, load(`${script_dir()}/metrics_as_classes.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
