import "../check" as check;

let model = Sequential([
    Input([4, 3, 2]),
    Dense(4),
    GroupNormalization(2, #{ axis: 1 }),
    GroupNormalization(-1, #{ scale: false }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/group_normalization_axis.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
