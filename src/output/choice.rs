//! Which counts become profiles: the method for each event, and the build for each path.

use std::cmp::Reverse;

use crate::binary::identity::BinaryId;
use crate::counts::{Counts, Method};
use crate::perf::names::{is_listed, suitability};
use crate::tally::{BinaryTally, Series};
use crate::verdict::{self, Assessment, Verdict};

/// A build gives way to an older one that has gone on running for this long after it, in nanoseconds.
const ROLLBACK: u64 = 60_000_000_000;

/// The counts from which one event's profile is made.
pub struct Choice<'a> {
    /// The event and the method.
    pub series: &'a Series,
    /// Their counts.
    pub counts: &'a Counts,
    /// For traces, the samples that were taken beside them.
    pub beside: Option<&'a Counts>,
    /// Whether the counts are enough.
    pub assessment: Assessment,
}

/// For each event of `binary` that `lists` name, the best method that has enough samples. The first is the event that
/// is best suited to execution counts.
pub fn choose<'a>(binary: &'a BinaryTally, lists: &[String]) -> Vec<Choice<'a>> {
    let rank = |choice: &Choice| {
        let usable = choice.assessment.verdict > Verdict::Unusable;
        let merit = usable.then(|| {
            (suitability(&choice.series.event) > 0, choice.series.method, suitability(&choice.series.event))
        });
        (merit, choice.counts.samples)
    };

    let mut choices: Vec<_> = binary
        .series
        .iter()
        .filter(|(series, _)| is_listed(&series.event, lists))
        .map(|(series, counts)| {
            let sampled = Series { method: Method::Samples, ..series.clone() };
            let beside = binary.series.get(&sampled).filter(|_| series.method == Method::Traces);
            Choice { series, counts, beside, assessment: verdict::assess(counts, series.method) }
        })
        .collect();
    let patchy: Vec<_> = choices.extract_if(.., |choice| !is_representative(choice)).collect();
    for choice in &mut choices {
        if choice.series.method == Method::Samples
            && patchy.iter().any(|traces| traces.series.event == choice.series.event)
        {
            choice.assessment.advice.push("traces missed over a third of its time, in threads that ended too soon or could not be paused, so its counts are estimated from samples".into());
        }
    }
    choices.sort_by_key(|choice| Reverse(rank(choice)));
    let mut events = Vec::new();
    choices.retain(|choice| {
        !events.contains(&&choice.series.event) && {
            events.push(&choice.series.event);
            true
        }
    });
    choices
}

/// Whether the counts are not traces that miss much of the time that the samples beside them show. That
/// happens when the busiest threads cannot be traced, or end too soon.
fn is_representative(Choice { counts, beside, .. }: &Choice) -> bool {
    let samples = beside.filter(|samples| samples.samples >= verdict::LEAST_SAMPLES);
    samples.is_none_or(|samples| counts.traced_time >= samples.traced_time / 3 * 2)
}

/// A build that a profile is wanted of.
pub struct Candidate<'a> {
    pub id: &'a BinaryId,
    pub binary: &'a BinaryTally,
    /// As [`choose`] gives them, and never empty.
    pub choices: Vec<Choice<'a>>,
}

impl Candidate<'_> {
    pub fn verdict(&self) -> Verdict {
        self.choices[0].assessment.verdict
    }
}

/// Sorts the builds of one path by their right to its file names: the newest of those with the best
/// verdict comes first. So a deploy takes over once its profile is as good, and so does a rollback.
pub fn order_by_right(builds: &mut [&Candidate], holder: Option<&BinaryId>) {
    // A verdict wavers near its threshold, which must not hand the names back to an older build.
    let held_since =
        builds.iter().find(|build| Some(build.id) == holder).map(|build| build.binary.first_seen);
    let older = builds.iter().filter(|build| Some(build.binary.first_seen) <= held_since);
    let holders_verdict = older.map(|build| build.verdict()).max();
    let latest = builds.iter().map(|build| build.binary.last_seen).max().unwrap_or(0);
    builds.sort_by_key(|build| {
        let still_runs = latest - build.binary.last_seen < ROLLBACK;
        let verdict = holders_verdict.filter(|_| Some(build.id) == holder).unwrap_or(build.verdict());
        Reverse((verdict, still_runs, build.binary.first_seen, build.id))
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::counts::Weight;

    #[test]
    fn traces_give_way_to_samples_only_if_they_miss_much_of_the_time_in_which_both_were_taken() {
        let method_for = |times: [u64; 2]| {
            let mut binary = BinaryTally::new("/app".as_ref());
            for (method, traced_time) in [Method::Traces, Method::Samples].into_iter().zip(times) {
                let counts =
                    Counts { samples: 1000, weight: Weight([500.0; 2]), traced_time, ..Counts::default() };
                binary.series.insert(Series { event: "cpu-clock".into(), method }, counts);
            }
            choose(&binary, &[])[0].series.method
        };
        assert_eq!(
            [[90, 100], [30, 100], [30, 0]].map(method_for),
            [Method::Traces, Method::Samples, Method::Traces]
        );
    }

    #[test]
    fn a_new_build_keeps_the_names_when_its_verdict_wavers() {
        let ids = [1, 2].map(|byte| BinaryId::Code([byte; 16]));
        let tallies = [(0, 10), (10, 20)].map(|(first_seen, last_seen)| BinaryTally {
            first_seen,
            last_seen,
            ..BinaryTally::new("/app".as_ref())
        });
        let (series, counts) = (Series { event: String::new(), method: Method::Samples }, Counts::default());
        let [old, new] = [(0, Verdict::Good), (1, Verdict::Thin)].map(|(n, verdict)| {
            let assessment = Assessment { verdict, settled_percent: 0.0, advice: Vec::new() };
            let choices = vec![Choice { series: &series, counts: &counts, beside: None, assessment }];
            Candidate { id: &ids[n], binary: &tallies[n], choices }
        });
        for (holder, winner) in [(None, old.id), (Some(old.id), old.id), (Some(new.id), new.id)] {
            let mut builds = [&old, &new];
            order_by_right(&mut builds, holder);
            assert_eq!(builds[0].id, winner);
        }
    }
}
