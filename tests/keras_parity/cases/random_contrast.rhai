import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(2),
    RandomContrast([-0.4, 0.4], #{ value_range: [-1, 1] }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/random_contrast.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
