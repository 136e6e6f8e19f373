import "../check" as check;

let model = Sequential([
    Input([4, 3]),
    Dense(4),
    SimpleRNN(3, #{ activation: "relu", return_sequences: true }),
    GRU(3, #{ activation: "relu", return_sequences: true }),
    LSTM(3, #{ activation: "relu", recurrent_activation: "hard_sigmoid" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/recurrent_relu.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
