import "../check" as check;

let scaler = Normalization(#{ axis: 1, invert: true });
let model = Sequential([
    Input([7, 3]),
    scaler,
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::adapting(scaler, load(`${script_dir()}/normalization_adapted_inverse.safetensors`));
check::against_keras(model, load(`${script_dir()}/normalization_adapted_inverse.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
