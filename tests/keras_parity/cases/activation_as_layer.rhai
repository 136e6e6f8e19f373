import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(4),
    Dense(3, #{ activation: LeakyReLU(0.1) }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/activation_as_layer.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
