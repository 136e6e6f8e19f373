//! Whether short jobs are worth sharing. That depends on where the system has put the threads: between the dies of a
//! large processor a cache line takes four times as long to pass, and a small model is then quicker on one core. So
//! both ways are timed now and then, and the quicker is kept. Results do not depend on the choice.

use std::time::{Duration, Instant};

/// The jobs that are timed together. They span several training steps of a small model.
const WINDOW_JOBS: u32 = 64;

/// Jobs that fill a longer window are always shared.
const LONGEST_WINDOW: Duration = Duration::from_micros(80 * WINDOW_JOBS as u64);

/// The windows after which the other way is tried again.
const SHARING_STINT: u32 = 256;
const ALONE_STINT: u32 = 32;

/// Working alone must be this many times as fast to be chosen.
const MARGIN: f64 = 1.1;

#[derive(Default)]
pub(super) struct Trials {
    is_alone: bool,
    /// The current window's start, and its jobs so far.
    started: Option<Instant>,
    jobs: u32,
    /// The windows since the last switch, and the time of the latest.
    windows: u32,
    latest: Duration,
    /// What a window took before that switch.
    other_way: Option<Duration>,
}

impl Trials {
    /// Counts a job, and says whether the caller should do it alone if it is short.
    pub fn next_is_alone(&mut self) -> bool {
        if self.jobs == 0 {
            let now = Instant::now();
            if let Some(started) = self.started.replace(now) {
                self.end_window(now - started);
            }
        }
        self.jobs = (self.jobs + 1) % WINDOW_JOBS;
        self.is_alone
    }

    fn end_window(&mut self, took: Duration) {
        // The quicker of two, since one may have been interrupted, or spent moving data after a switch.
        let time = took.min(std::mem::replace(&mut self.latest, took));
        self.windows = self.windows.saturating_add(1);
        if self.windows >= 2 && self.should_switch(time) {
            self.is_alone = !self.is_alone;
            self.other_way = Some(time);
            self.windows = 0;
        }
    }

    fn should_switch(&self, time: Duration) -> bool {
        if time > LONGEST_WINDOW {
            return self.is_alone;
        }
        let is_quicker_alone = |alone: Duration, sharing: Duration| alone.mul_f64(MARGIN) < sharing;
        match self.other_way {
            None => true,
            Some(sharing) if self.is_alone => {
                self.windows >= ALONE_STINT || !is_quicker_alone(time, sharing)
            }
            Some(alone) => self.windows >= SHARING_STINT || is_quicker_alone(alone, time),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 windows are worked alone, if each takes these microseconds.
    fn windows_alone(trials: &mut Trials, sharing: impl Fn(usize) -> u64, alone: u64) -> usize {
        let mut window = |index: usize| {
            let was_alone = trials.is_alone;
            trials.end_window(Duration::from_micros(if was_alone {
                alone
            } else {
                sharing(index)
            }));
            was_alone
        };
        (0..1000).filter(|&index| window(index)).count()
    }

    #[test]
    fn it_follows_the_quicker_way_as_the_threads_are_moved() {
        let mut trials = Trials::default();
        for _ in 0..2 {
            assert!(windows_alone(&mut trials, |_| 600, 850) < 45);
            assert!(windows_alone(&mut trials, |_| 1300, 850) > 900);
        }
    }

    #[test]
    fn an_interruption_or_a_tie_does_not_stop_the_sharing() {
        let interrupted = |index| if index % 7 == 3 { 9000 } else { 600 };
        assert!(windows_alone(&mut Trials::default(), interrupted, 850) < 10);
        assert!(windows_alone(&mut Trials::default(), |_| 850, 830) < 10);
    }

    #[test]
    fn long_jobs_are_always_shared() {
        let long = LONGEST_WINDOW.as_micros() as u64 + 1;
        assert_eq!(windows_alone(&mut Trials::default(), |_| long, long / 2), 0);
    }
}
