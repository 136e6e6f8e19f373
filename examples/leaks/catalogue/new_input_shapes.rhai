// tf.function and jax.jit compile once for each input shape and keep every result, so sequences of
// ever new lengths fill a cache. Here plans belong to one call, and a call keeps only the latest few.
let model = Sequential([Input([(), 3]), GRU(4), Dense(1)]);
model.compile(#{ optimizer: "adam", loss: "mse" });
assert_no_leak(60, |round| {
    model.train_on_batch(ones([2, round + 1, 3]), ones([2, 1]));
    model.predict(ones([round + 1, 5, 3]));
});

// The same inside one fit: an epoch brings 20 lengths that no earlier one had.
let length = 0;
let batches = generator(|step| { length += 1; [ones([2, length, 3]), ones([2, 1])] }, #{ steps: 20 });
let heap = [0, 0, 0, 0, 0, 0];
let note = LambdaCallback(#{ on_epoch_end: |epoch, logs| heap[epoch] = memory().heap_bytes - memory().bytes });
model.fit(batches, #{ epochs: 6, callbacks: [note], verbose: 0 });
assert(heap[5] - heap[1] < 4096, `the heap grew: ${heap}`);
