// In Python, a caught exception holds the frames that it passed through, and with them the step's tensors.
// In TensorFlow.js, an error outside tidy strands whatever had been made. Here unwinding frees it all.
let x = random_normal([64, 4]);
let model = Sequential([Input([4]), Dense(32), Dense(4)]);
model.compile(#{ optimizer: "adam", loss: "mse" });
let batches = generator(|step| if step < 3 { [x, x] } else { throw "the disk went away" }, #{ steps: 5 });
let caught = ();
assert_no_leak(50, |round| {
    caught = ();
    try { model.fit(batches, #{ verbose: 0 }); } catch (error) { caught = error; }
    assert(caught == "the disk went away", "the fit failed part of the way through");
});
