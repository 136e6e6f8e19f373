import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    AveragePooling1D(4, #{ strides: 1, padding: "same" }),
    MaxPooling1D(2, #{ padding: "same" }),
    GlobalMaxPooling1D(#{ keepdims: true }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/pooling1d_same.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
