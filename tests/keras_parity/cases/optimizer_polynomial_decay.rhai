import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: Adam(#{ learning_rate: PolynomialDecay(0.05, 6, 0.01, #{ power: 2.0 }) }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/optimizer_polynomial_decay.safetensors`), #{ batch_size: 4, epochs: 3, shuffle: false, verbose: 0 });
