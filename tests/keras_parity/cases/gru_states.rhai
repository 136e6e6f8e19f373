import "../check" as check;

let x = Input([7, 3]);
let start = Input([3]);
let outputs = GRU(3, #{ return_sequences: true, return_state: true, go_backwards: true }).apply(x, #{ initial_state: start });
let steps = outputs[0];
let h = outputs[1];
let y = SimpleRNN(3).apply(steps, #{ initial_state: h });
let model = Model([x, start], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/gru_states.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
