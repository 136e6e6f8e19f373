//! A `sleep` that can be cancelled, and an `exit` whose status counts.

use std::any::TypeId;
use std::time::Duration;

use nnscript_core::ErrorKind;
use rhai::{Dynamic, EvalAltResult, INT, Instant, Position};

use crate::bindings::calls::call::Site;
use crate::bindings::calls::natives::Natives;
use crate::fault::{Fault, Result};

/// How long a sleeping script goes without asking whether it is cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) fn install(natives: &mut Natives) {
    for number in [TypeId::of::<INT>(), TypeId::of::<f64>()] {
        natives.add("sleep", &[number], |site, seconds| {
            sleep(site, site.convert(&seconds[0], "seconds")?)
        });
    }
    for status in [TypeId::of::<INT>(), TypeId::of::<Dynamic>()] {
        natives.add("exit", &[status], |site, status| exit(site, &status[0]));
    }
}

/// As in Python, a string is the reason for failing.
fn exit(site: Site, status: &Dynamic) -> Result<Dynamic> {
    if status.is_string() {
        return Err(Fault::new(ErrorKind::Assertion, status.to_string()));
    }
    match site.convert::<INT>(status, "exit's status")? {
        0 => Err(Box::new(EvalAltResult::Exit(Dynamic::UNIT, Position::NONE)).into()),
        status => Err(Fault::new(
            ErrorKind::Assertion,
            format!("the script called exit({status})"),
        )),
    }
}

fn sleep(site: Site, seconds: f64) -> Result<Dynamic> {
    let started = Instant::now();
    while let left @ f64::MIN_POSITIVE.. = seconds - started.elapsed().as_secs_f64() {
        site.run.tick()?;
        std::thread::sleep(Duration::from_secs_f64(
            left.min(POLL_INTERVAL.as_secs_f64()),
        ));
    }
    Ok(Dynamic::UNIT)
}
