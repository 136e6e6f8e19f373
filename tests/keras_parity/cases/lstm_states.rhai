import "../check" as check;

let x = Input([7, 3]);
let prompt = Input([4, 2]);
let outputs = LSTM(3, #{ return_state: true }).apply(x);
let last = outputs[0];
let h = outputs[1];
let c = outputs[2];
let y = LSTM(3, #{ return_sequences: true }).apply(prompt, #{ initial_state: [h, c] });
let model = Model([x, prompt], y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/lstm_states.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
