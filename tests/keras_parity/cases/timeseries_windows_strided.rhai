import "../check" as check;

let model = Sequential([
    Input([3, 2]),
    Flatten(),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::on_windows(model, load(`${script_dir()}/timeseries_windows_strided.safetensors`), #{ sequence_length: 3, sequence_stride: 3, sampling_rate: 2, batch_size: 4, start_index: 2, end_index: 28 }, #{ epochs: 2, shuffle: false, verbose: 0 });
