import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    GRU(3, #{ reset_after: false, return_sequences: true }),
    GRU(3, #{ use_bias: false }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/gru_reset_before.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
