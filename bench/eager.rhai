// Times eager operations, and prints a JSON line for each. peers/numpy_peer.py has the same ones.
// `only=sum` keeps those whose names contain that text.
import "timing" as timing;

let options = args(#{ only: "" });

let a = random_uniform([1000, 1000]);
let b = random_uniform([1000, 1000]);
let row = random_uniform([1000]);
let column = random_uniform([1000, 1]);
let images = random_uniform([64, 64, 64, 3]);
let colour = random_uniform([3]);
let cube = random_uniform([100, 100, 100]);
let small = random_uniform([8, 8]);
let table = random_uniform([100000, 64]);
let rows = random_int([10000], 0, 100000);
let columns = random_int([500], 0, 1000);
let flat = a.flatten();
let places = random_int([100000], 0, 1000000);

let operations = [
    ["add", || a + b],
    ["add, 8×8", || small + small],
    ["multiply by a number", || a * 2.0],
    ["broadcast a row", || a + row],
    ["broadcast a column", || a * column],
    ["broadcast a row and a column", || column + row],
    ["broadcast over 3 channels", || images - colour],
    ["exp", || a.exp()],
    ["where", || where(a > b, a, b)],
    ["sum", || a.sum()],
    ["sum, axis 0 of 3", || cube.sum(0)],
    ["sum, axis 1 of 3", || cube.sum(1)],
    ["sum, axis 2 of 3", || cube.sum(2)],
    ["sum over 3 channels", || images.sum(3)],
    ["mean of each channel", || images.mean([0, 1, 2])],
    ["max, axis 0", || a.max(0)],
    ["max, axis 1", || a.max(1)],
    ["argmax, axis 0", || a.argmax(0)],
    ["argmax, axis 1", || a.argmax(1)],
    ["transpose", || a.transpose().reshape(a.transpose().shape)],
    ["transpose to channels first", || images.transpose([0, 3, 1, 2])],
    ["transpose the outer axes", || cube.transpose([1, 0, 2])],
    ["gather rows", || table.take(rows)],
    ["gather columns", || a.take(columns, 1)],
    ["gather elements", || flat.take(places)],
];
for operation in operations {
    let name = operation[0];
    let work = operation[1];
    if name.contains(options.only) {
        print(#{ name: name, shape: work.call().shape, seconds: timing::best_call(work) }.to_json());
    }
}
