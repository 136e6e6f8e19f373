import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    Conv1D(3, 2, #{ activity_regularizer: L1L2(0.01, 0.02) }),
    LSTM(3, #{ activity_regularizer: L2(0.1) }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/activity_regularizer.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
