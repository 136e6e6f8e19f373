import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(4),
    LayerNormalization(#{ axis: [1, 3], center: false }),
    LayerNormalization(#{ axis: 2 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/layer_normalization_axes.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
