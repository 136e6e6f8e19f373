// A value that stores a closure which captures it is a cycle. Python frees one only when its collector
// next runs, and Rhai never does. Here the check names the line, and the end of the run frees it.
let report = "";
try {
    assert_no_leak(5, |round| {
        let agent = #{ weights: ones([1000]) };
        agent.total = || agent.weights.sum();
    });
} catch (error) {
    report = error.message;
}
assert(report.contains("closure_cycle.rhai:6"), "the cycle is reported at the line that made its tensor");

// `this` captures nothing, so there is no cycle.
assert_no_leak(50, |round| {
    let agent = #{ weights: ones([1000]) };
    agent.total = || this.weights.sum();
    agent.total();
});
