import "../check" as check;

let model = Sequential([
    Input([7, 3]),
    Dense(4),
    DepthwiseConv1D(2, #{ strides: 2, padding: "same", depth_multiplier: 2 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/depthwise_conv1d.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
