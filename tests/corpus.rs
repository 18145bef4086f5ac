//! Recordings by perf 3.2 to 6.x, on several architectures. They are not part of the project: the tests
//! read them from `$AFDO_LIVE_CORPUS`, or `../shared/perf-corpus`, where `expected.tsv` has their true counts.

mod support;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use support::recorder::{Scratch, say_not_run};
use support::{output, project};

#[test]
fn every_recording_has_its_true_counts_from_a_file_and_from_standard_input() {
    let corpus = std::env::var_os("AFDO_LIVE_CORPUS").map_or(project("../shared/perf-corpus"), PathBuf::from);
    let Ok(table) = std::fs::read_to_string(corpus.join("expected.tsv")) else {
        return say_not_run(&format!("needs the recordings in {}", corpus.display()));
    };
    let mut lines = table.lines().map(|line| line.split('\t'));
    let columns: Vec<_> = lines.next().unwrap().collect();
    let rows: Vec<BTreeMap<_, _>> = lines.map(|cells| columns.iter().copied().zip(cells).collect()).collect();
    assert!(!rows.is_empty());
    for (row, piped) in rows.iter().flat_map(|row| [(row, false), (row, true)]) {
        let (scratch, name) = (Scratch::new(), row["file"]);
        let done = match piped {
            true => output(scratch.command("--stdin").stdin(File::open(corpus.join(name)).unwrap())),
            false => output(scratch.command("--input").arg(corpus.join(name))),
        };
        std::assert_matches!(done.status.code(), Some(0 | 1), "{name}: {done:?}");
        let summary = scratch.summary();
        let found = [
            &summary["samples"],
            &summary["records"]["switch"],
            &summary["records"]["namespaces"],
            &summary["records"]["throttle"],
        ];
        assert_eq!(
            found.map(ToString::to_string),
            ["samples", "switch", "namespaces", "throttle"].map(|column| row[column]),
            "{name}"
        );

        let by_event = summary["events"].as_array().unwrap().iter().map(|event| event["samples"].to_string());
        assert!(
            by_event.filter(|n| n != "0").eq(row["samples_per_event"].split(';').filter(|&n| n != "0")),
            "{name}"
        );
        assert!(
            summary["dropped"]["malformed"] == 0 && summary["mapped_percent"].as_f64() > Some(95.0),
            "{name}"
        );

        // Only these moved their text. Three others have anonymous memory right after a library.
        let moved = summary["binaries"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|binary| binary["hugepage_samples"].as_f64());
        let share = moved.sum::<f64>() / summary["samples"].as_f64().unwrap();
        let expected = if name.contains("-whole-") {
            0.95..1.01
        } else if name.starts_with("hugetext") {
            0.3..0.37
        } else {
            0.0..1e-9
        };
        assert!(expected.contains(&share), "{name}: {share}");
    }
}
