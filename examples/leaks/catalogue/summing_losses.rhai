// In PyTorch, `total += loss` keeps every step's graph unless the loss is detached first.
// Here the tape ends with value_and_grad, and a loss is four bytes.
let x = random_normal([64, 8]);
let w = Variable(ones([8, 1]));
let optimizer = SGD(0.01).build([w]);
let total = tensor(0.0);
assert_no_leak(200, |round| {
    let step = value_and_grad([w], || x.matmul(w).square().mean());
    optimizer.apply(step.grads);
    total += step.value;
});
