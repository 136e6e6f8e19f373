import "../check" as check;

let x = Input([7, 3]);
let row = Input([6]);
let gate = Dense(3).apply(row);
let y = Multiply().apply([x, gate]);
let model = Model([x, row], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/merge_broadcast.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
