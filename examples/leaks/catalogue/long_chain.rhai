// A graph of nodes that own their parents is freed by recursion, which a long chain turns into a stack
// overflow, and the tables that tracked it stay at their largest. Here the tape is a flat list.
let options = args(#{ steps: 1000000 });
let w = Variable(tensor(1.0));
let before = memory().heap_bytes;
assert_no_leak(2, |round| {
    let step = value_and_grad([w], || {
        let x = w.value;
        for i in 0..options.steps { x = -x; }
        x
    });
    assert(step.grads[0].abs().item() == 1.0, "the gradient came down the whole chain");
});
assert(memory().heap_bytes - before < 1000000, "the heap is back where it was");
