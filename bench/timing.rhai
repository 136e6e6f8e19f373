// The timers that the benchmark's scripts share. Each gives its best time, since noise only ever adds.

// The seconds that one call takes, over five batches of at least 20 ms.
fn best_call(work) {
    let best = 1e30;
    for batch in 0..5 {
        let started = timestamp();
        let calls = 0;
        let chunk = 1;
        while started.elapsed < 0.02 {
            for call_index in 0..chunk { work.call(); }
            calls += chunk;
            chunk *= 2;
        }
        best = min(best, started.elapsed / calls);
    }
    best
}

// The seconds of the quickest of three epochs that follow a first one.
fn best_epoch(model, x, y, batch_size) {
    let started = timestamp();
    let marks = [];
    let mark = LambdaCallback(#{ on_epoch_end: |epoch, logs| marks.push(started.elapsed) });
    model.fit(x, y, #{ batch_size: batch_size, epochs: 4, verbose: 0, callbacks: [mark] });
    min(marks[1] - marks[0], min(marks[2] - marks[1], marks[3] - marks[2]))
}
