import "../check" as check;

let model = Sequential([
    Input([5, 4, 2]),
    Dense(4),
    Conv2D(8, [3, 2], #{ strides: [2, 1], padding: "same", groups: 4 }),
    Dense(2),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/conv2d_group_for_each_channel.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
