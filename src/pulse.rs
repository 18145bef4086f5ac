//! Shows another thread whether a stage of the pipeline is stuck.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counts a stage's changes between working and waiting. It is even while the stage works.
#[derive(Debug, Default)]
pub struct Pulse(AtomicU64);

impl Pulse {
    /// Runs `wait`, which blocks for lack of input or of room. That is no fault of this stage.
    pub fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Relaxed);
        let result = wait();
        self.0.fetch_add(1, Relaxed);
        result
    }

    /// Where the stage is now.
    pub fn mark(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Whether the stage is still at the piece of work that it was at when it had `mark`.
    pub fn is_stuck_at(&self, mark: u64) -> bool {
        self.mark() == mark && mark.is_multiple_of(2)
    }
}
