import "../check" as check;

let model = Sequential([
    Input([4, 3]),
    Dense(4),
    Bidirectional(GRU(3, #{ return_sequences: true }), #{ merge_mode: "sum" }),
    Bidirectional(SimpleRNN(3, #{ return_sequences: true }), #{ merge_mode: "mul" }),
    Bidirectional(SimpleRNN(3), #{ merge_mode: "ave" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/bidirectional_merge_modes.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
