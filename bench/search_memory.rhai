// A long search in which trials also diverge, run out of memory, throw and are pruned. It fails unless the
// resident set is flat. Run it with --memory-limit 50MB.
let options = args(#{ trials: 2000, journal: "search_memory.jsonl" });
let x = random_normal([256, 16]);
let y = x.square().sum(1);
let settled = ();
let highest = 0;

let space = #{ rate: log_uniform(1e-4, 10), units: int_range(8, 512), layers: int_range(1, 3) };
let trials = search(space, |hp| {
    let now = memory();
    if trial_number() == options.trials / 10 { settled = now; }
    if settled != () {
        assert(now.tensors == settled.tensors && now.bytes == settled.bytes, "a trial left tensors behind");
        highest = max(highest, now.rss_bytes);
    }
    let model = Sequential([Input([16])]);
    for layer in 0..hp.layers { model.add(Dense(if trial_number() % 50 == 20 { 1000000 } else { hp.units }, "relu")); }
    model.add(Dense(1));
    model.compile(SGD(hp.rate), "mse");
    let history = model.fit(x, y, #{ epochs: 3, batch_size: 64, validation_split: 0.25, callbacks: MedianStopping() });
    if trial_number() % 50 == 30 { throw "on purpose"; }
    history.val_loss[-1]
}, #{ trials: options.trials, journal: options.journal, verbose: 0 });

let kinds = #{ pruned: trials.filter(|trial| trial.pruned).len() };
for trial in trials.filter(|trial| trial.error != ()) { kinds[trial.error.kind] = (kinds.get(trial.error.kind) ?? 0) + 1; }
print(`${trials.len()} trials, of which ${kinds}`);
print(`resident: ${settled.rss_bytes / 1000} kB at trial ${options.trials / 10}, and at most ${highest / 1000} kB after`);
assert(kinds.keys() == ["diverged", "out_of_memory", "pruned", "script"], "the trials did not end in each way, and no other");
assert(highest - settled.rss_bytes < 2000000, "the resident set grew by 2 MB or more");
