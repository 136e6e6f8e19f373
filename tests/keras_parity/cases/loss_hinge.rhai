import "../check" as check;

let model = Sequential([
    Input([6]),
    Dense(5, #{ activation: "tanh" }),
    Dense(3),
]);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "hinge", metrics: ["squared_hinge"] });
check::against_keras(model, load(`${script_dir()}/loss_hinge.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
