// Prints how far above the minimum a search of a standard test function ends, a line for each seed.
let options = args(#{ function: "branin", sampler: "tpe", seeds: 20, trials: 100 });

fn branin(x) {
    let valley = x[1] - 5.1 / (4.0 * PI() ** 2) * x[0] ** 2 + 5.0 / PI() * x[0] - 6.0;
    valley ** 2 + 10.0 * (1.0 - 1.0 / (8.0 * PI())) * cos(x[0]) + 10.0 - 0.397887
}

fn hartmann(x) {
    let widths = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]];
    let centres = [
        [1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381],
    ];
    let value = 3.32237;
    for (depth, well) in [1.0, 1.2, 3.0, 3.2] {
        let distance = 0.0;
        for axis in 0..6 { distance += widths[well][axis] * (x[axis] - centres[well][axis] * 1e-4) ** 2; }
        value -= depth * exp(-distance);
    }
    value
}

fn rosenbrock(x) {
    let value = 0.0;
    for axis in 0..3 { value += 100.0 * (x[axis + 1] - x[axis] ** 2) ** 2 + (1.0 - x[axis]) ** 2; }
    value
}

let ranges = [];
switch options.function {
    "branin" => ranges = [uniform(-5, 10), uniform(0, 15)],
    "hartmann" => ranges.pad(6, uniform(0, 1)),
    "rosenbrock" => ranges.pad(4, uniform(-5, 10)),
}
let space = #{};
for (range, axis) in ranges { space[`x${axis}`] = range; }

let function = Fn(options.function);
for seed in 0..options.seeds {
    let settings = #{ sampler: options.sampler, trials: options.trials, seed: seed, verbose: 0 };
    print(search(space, |hp| function.call(hp.values()), settings)[0].score);
}
