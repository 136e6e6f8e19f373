import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ kernel_constraint: MaxNorm(0.5), bias_constraint: NonNeg() }),
    Dense(4, #{ kernel_constraint: UnitNorm(#{ axis: 1 }) }),
    Dense(2, #{ kernel_constraint: MinMaxNorm(1.5, 2.0, #{ rate: 0.5 }) }),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/constraints.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
