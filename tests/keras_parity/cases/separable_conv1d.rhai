import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    SeparableConv1D(3, 3, #{ dilation_rate: 2, padding: "same", activation: "tanh" }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/separable_conv1d.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
