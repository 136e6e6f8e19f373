// In NumPy and PyTorch a slice is a view, so one kept row pins the whole array.
// Here a slice is a copy: a ring of ten rows holds 40 kB, and not the 40 MB that they were cut from.
let rows = [];
assert_no_leak(30, |round| {
    rows.push(random_normal([1000, 1000])[0]);
    if rows.len() > 10 { rows.shift(); }
}, #{ warmup: 10 });
assert(memory().bytes == 40000, memory_report());
