import "../check" as check;

let x = Input([7, 3]);
let memory = Input([5, 2]);
let query = Dense(4).apply(x);
let value = Dense(4).apply(memory);
let mixed = Attention().apply([query, value]);
let y = Dense(2).apply(mixed);
let model = Model([x, memory], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/attention_luong.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
