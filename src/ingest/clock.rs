//! Turns a recording's times into times of day, which put the builds of different recordings in order.

use std::time::SystemTime;

/// A recording does not say when its clock started, so one of its records is tied to a time of day.
#[derive(Default)]
pub struct Clock {
    newest: u64,
    /// A time of the recording, and the same in nanoseconds since 1970. It never changes once set.
    tie: Option<(u64, u64)>,
}

impl Clock {
    /// Notes that a record of `time` has been read. Unless it is from a file, it has only just been made.
    pub fn note(&mut self, time: u64, modified: Option<SystemTime>) {
        self.newest = self.newest.max(time);
        if modified.is_none() && time > 0 {
            self.tie(None);
        }
    }

    /// `time` in nanoseconds since 1970, roughly. A file was last `modified` at its newest record.
    pub fn since_1970(&mut self, time: u64, modified: Option<SystemTime>) -> u64 {
        let (recorded, of_day) = self.tie(modified);
        of_day.saturating_add_signed(time.wrapping_sub(recorded) as i64)
    }

    fn tie(&mut self, modified: Option<SystemTime>) -> (u64, u64) {
        *self.tie.get_or_insert_with(|| {
            let of_day = modified.unwrap_or_else(SystemTime::now).duration_since(SystemTime::UNIX_EPOCH);
            (self.newest, of_day.unwrap_or_default().as_nanos() as u64)
        })
    }
}
