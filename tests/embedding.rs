//! The library, as a Rust host uses it.

use std::cell::RefCell;
use std::rc::Rc;

use nnscript::{Cause, Host, Runner};
use nnscript_core::Engine;

/// Keeps what is printed, and cancels the run when that is "stop".
#[derive(Clone, Default)]
struct Recorder(Rc<RefCell<Vec<String>>>);

impl Host for Recorder {
    fn print(&self, text: &str) {
        self.0.borrow_mut().push(text.to_owned());
    }

    fn is_cancelled(&self) -> bool {
        self.0.borrow().last().is_some_and(|text| text == "stop")
    }
}

#[test]
fn however_a_run_ends_its_tensors_are_freed_and_the_host_is_let_go() {
    let (engine, host) = (Engine::cpu(), Recorder::default());
    let runner = Runner::new(&engine, host.clone());
    let cycle = "let m = #{ t: ones([9]) }; m.f = || m;";

    runner.run("fine", &format!("{cycle} print(memory().rss_bytes == ());")).unwrap();
    let error = runner.run("failing", &format!("{cycle}\nassert(false, \"no\");")).unwrap_err();
    assert_eq!(
        (error.cause(), error.message(), error.location()),
        (Cause::Script, "no", Some(("failing", 2)))
    );
    let error = runner.run("endless", &format!("{cycle} print(\"stop\"); loop {{}}")).unwrap_err();
    assert_eq!(error.cause(), Cause::Cancelled);

    assert_eq!((engine.memory().tensors, engine.memory().peak_bytes), (0, 36));
    assert_eq!(*host.0.borrow(), ["true", "stop"]);
    drop(runner);
    assert_eq!(Rc::strong_count(&host.0), 1);
}
