//! What systemd is told: readiness, a status line, reloads, and that we are still making progress.

use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, at};
use sd_notify::NotifyState;

use crate::message::printable;
use crate::pipeline::{Phase, Pipeline};

/// How often to look whether the targets are attached, and then how often to report.
const WHILE_STARTING: Duration = Duration::from_millis(10);
const WHILE_RUNNING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    Running,
    Stopping,
}

pub struct Manager {
    stage: Stage,
    watchdog: Option<Duration>,
    due: Instant,
    status: String,
    /// Each stage's mark when the watchdog was last fed.
    marks: Vec<[u64; 3]>,
}

impl Manager {
    /// The service manager that started us and listens, if there is one.
    pub fn find() -> Option<Self> {
        std::env::var_os("NOTIFY_SOCKET").map(|_| Self {
            stage: Stage::Starting,
            watchdog: sd_notify::watchdog_enabled(),
            due: Instant::now(),
            status: String::new(),
            marks: Vec::new(),
        })
    }

    /// When to call [`Self::report`].
    pub fn due(&self) -> Receiver<Instant> {
        at(self.due)
    }

    pub fn report(&mut self, pipelines: &[Pipeline]) {
        // Asked first, so that the status that goes with readiness is no older than it.
        let phases: Vec<_> = pipelines.iter().map(Pipeline::phase).collect();
        let status = pipelines.iter().map(Pipeline::status).collect::<Vec<_>>().join("; ");
        if status != self.status {
            tell(&[NotifyState::Status(&printable(&status))]);
            self.status = status;
        }
        if self.stage == Stage::Starting
            && !phases.contains(&Phase::Starting)
            && phases.contains(&Phase::Running)
        {
            self.stage = Stage::Running;
            tell(&[NotifyState::Ready]);
        }
        let is_stuck =
            pipelines.iter().zip(&self.marks).any(|(pipeline, &marks)| pipeline.is_stuck_at(marks));
        if self.watchdog.is_some() && !is_stuck {
            self.marks = pipelines.iter().map(Pipeline::marks).collect();
            tell(&[NotifyState::Watchdog]);
        }
        let period = if self.stage == Stage::Starting { WHILE_STARTING } else { WHILE_RUNNING };
        self.due = Instant::now() + self.watchdog.map_or(period, |limit| period.min(limit / 4));
    }

    /// Says that a reload has begun, unless we are not running. Says whether it did.
    pub fn begin_reload(&self) -> bool {
        let now = NotifyState::monotonic_usec_now().ok().filter(|_| self.stage == Stage::Running);
        now.map(|now| tell(&[NotifyState::Reloading, now])).is_some()
    }

    pub fn end_reload(&self) {
        if self.stage == Stage::Running {
            tell(&[NotifyState::Ready]);
        }
    }

    pub fn begin_stop(&mut self) {
        self.stage = Stage::Stopping;
        tell(&[NotifyState::Stopping]);
    }
}

fn tell(states: &[NotifyState]) {
    // A manager that has stopped listening is no reason to stop recording.
    let _ = sd_notify::notify(states);
}
