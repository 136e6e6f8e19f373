import "../check" as check;

let x = Input([4, 3]);
let outputs = Bidirectional(LSTM(2, #{ return_sequences: true, return_state: true })).apply(x);
let steps = outputs[0];
let h = outputs[1];
let c = outputs[2];
let back_h = outputs[3];
let back_c = outputs[4];
let later = Bidirectional(GRU(2)).apply(steps, #{ initial_state: [back_h, c] });
let y = Concatenate().apply([later, h, back_c]);
let model = Model(x, y);
model.compile(#{ optimizer: SGD(#{ learning_rate: 0.1 }), loss: "mse" });
check::against_keras(model, load(`${script_dir()}/bidirectional_states.safetensors`), #{ batch_size: 4, epochs: 2, shuffle: false, verbose: 0 });
