import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(4),
    SeparableConv2D(3, 2, #{ strides: 2, padding: "same", depth_multiplier: 2 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/separable_conv2d_strided.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
