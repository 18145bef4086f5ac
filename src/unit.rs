//! What the weights of an event other than a timer stand for.
//!
//! The samples of one recording weigh the same, as in the other converters. Under `perf record -F` that weight
//! is the time between samples, since their mean period is known only at the end. It is turned into
//! occurrences when it meets counts that are in those.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The unit of one event's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    /// Occurrences of the event.
    Occurrences,
    /// Nanoseconds. The two sums give the rate of exchange, and are never scaled.
    Time {
        /// The weight of the samples.
        nanoseconds: u64,
        /// Their periods.
        occurrences: u64,
    },
}

/// The units by event. One that is not listed is added as it stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Units(pub BTreeMap<String, Unit>);

impl Units {
    /// Whether no event is listed.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes that weights of `event` in `unit` have been added.
    pub fn add(&mut self, event: &str, unit: Unit) {
        let sum = match (self.0.get(event), unit) {
            (None, _) => unit,
            (
                Some(&Unit::Time { nanoseconds: time, occurrences: periods }),
                Unit::Time { nanoseconds, occurrences },
            ) => Unit::Time {
                nanoseconds: time.saturating_add(nanoseconds),
                occurrences: periods.saturating_add(occurrences),
            },
            _ => Unit::Occurrences,
        };
        self.0.insert(event.into(), sum);
    }

    /// The events that are in time here and in occurrences in `other`, each with the factor that converts it.
    pub fn factors_to(&self, other: &Self) -> Vec<(String, f64)> {
        let factors = self.0.iter().filter_map(|(event, unit)| match (unit, other.0.get(event)?) {
            (&Unit::Time { nanoseconds, occurrences }, Unit::Occurrences) => {
                Some((event.clone(), occurrences.max(1) as f64 / nanoseconds.max(1) as f64))
            }
            _ => None,
        });
        factors.collect()
    }
}
