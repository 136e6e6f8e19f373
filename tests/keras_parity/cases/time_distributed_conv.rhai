import "../check" as check;

let model = Sequential([
    Input([3, 4, 2]),
    Dense(4),
    TimeDistributed(Conv1D(2, 2)),
    TimeDistributed(Flatten()),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/time_distributed_conv.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
