import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/fit_validation_freq.safetensors`), #{ batch_size: 4, epochs: 5, shuffle: false, verbose: 0, validation_split: 0.3, validation_freq: 2 });
