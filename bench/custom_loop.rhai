// Times a training step that the script writes itself, on a 16-32-32-1 network and a batch of 32.
import "timing" as timing;

let x = random_uniform([32, 16], -1, 1);
let y = x.slice(1, 0, 1);
let w1 = Variable(random_uniform([16, 32], -0.3, 0.3));
let w2 = Variable(random_uniform([32, 32], -0.3, 0.3));
let w3 = Variable(random_uniform([32, 1], -0.3, 0.3));
let b1 = Variable(zeros([32]));
let b2 = Variable(zeros([32]));
let b3 = Variable(zeros([1]));
let weights = [w1, b1, w2, b2, w3, b3];
let optimizer = Adam(0.001).build(weights);

let loss = || (((x @ w1 + b1).relu() @ w2 + b2).relu() @ w3 + b3 - y).square().mean();
let seconds = timing::best_call(|| optimizer.apply(value_and_grad(weights, loss).grads));
print(#{ seconds: seconds }.to_json());
