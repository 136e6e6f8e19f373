import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: Adam(0.01), loss: "mape", metrics: ["mape", "MSE", MeanAbsoluteError(#{ name: "error" }), "root_mean_squared_error"] });
check::against_keras(model, load(`${script_dir()}/metrics_of_regression.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
