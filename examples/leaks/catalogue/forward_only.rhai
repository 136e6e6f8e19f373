// In PyTorch, an output made outside no_grad holds every activation for a backward pass that never comes.
// Here a kept output is its own 128 bytes, and the 2 MB of activations behind it are gone.
let model = Sequential([Input([8]), Dense(16384, #{ activation: "relu" }), Dropout(0.1), Dense(1)]);
let x = random_normal([32, 8]);
let latest = ();
assert_no_leak(20, |round| latest = model.apply(x, #{ training: true }));

let with_output = memory().bytes;
latest = ();
assert(with_output - memory().bytes == 128, "the output held nothing else");
