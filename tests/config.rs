//! The configuration file.

mod support;

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use afdo_live::cli::Cli;
use clap::CommandFactory;
use nix::sys::signal::Signal::{SIGTERM, SIGUSR1};
use support::cgroup::daemon;
use support::deploys::{Builds, life, recording};
use support::recorder::{Recorder, Scratch};
use support::{Running, project, wait_for};

fn read(text: &str, options: &str) -> anyhow::Result<Vec<(Option<String>, Cli)>> {
    let scratch = Scratch::new();
    let words = ["afdo-live", "--config", "file"].into_iter().chain(options.split_whitespace());
    afdo_live::config::targets(
        &scratch.write("file", text.as_bytes()),
        &Vec::from_iter(words.map(OsString::from)),
    )
}

fn only(text: &str, options: &str) -> Cli {
    let mut targets = read(text, options).unwrap();
    assert_eq!(targets.len(), 1);
    targets.remove(0).1
}

fn complaint(text: &str) -> String {
    format!("{:#}", read(text, "").unwrap_err())
}

#[test]
fn the_example_gives_each_target_a_folder_and_the_shared_settings() {
    let text = std::fs::read_to_string(project("systemd/afdo-live.toml")).unwrap();
    for text in [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let targets = read(&text, "").unwrap();
        let [(_, cache), (name, web)] = &targets[..] else { panic!("{targets:?}") };
        assert_eq!((name.as_deref(), web.input.unit.as_deref()), (Some("web"), Some("nginx.service")));
        assert_eq!(web.output.out.as_deref(), Some(Path::new("/var/lib/afdo-live/web")));
        assert_eq!((web.output.counts_only, cache.output.counts_only), (false, true));
        assert_eq!(cache.input.interval, Some(Duration::from_secs(300)));
    }
}

#[test]
fn every_long_option_is_a_key() {
    for option in
        Cli::command().get_arguments().filter_map(|option| option.get_long()).filter(|&long| long != "config")
    {
        let said = complaint(&format!("{option} = {{}}"));
        assert!(said.contains(&format!("`{option}`: use ")), "{said}");
    }
}

#[test]
fn options_win_over_a_target_and_a_target_over_the_top_level() {
    let text = "keep = 1\nresume = true\nfreq = 99\ntrace = true\nformat = ['gcc', 'bolt']\nout = 'all'\n\
                [target.a]\npid = [1, 2]\nkeep = 2\nresume = false\nout = 'own'";
    let cli = only(text, "");
    assert_eq!((cli.output.keep, cli.input.resume, cli.sampling.freq), (Some(2), false, Some(99)));
    assert_eq!((cli.input.pid, cli.output.format.len(), cli.output.out), (vec![1, 2], 2, Some("own".into())));

    let cli = only(text, "--keep 3 -c 5000 --no-trace --format llvm -o typed");
    assert_eq!((cli.output.keep, cli.sampling.freq, cli.sampling.count), (Some(3), None, Some(5000)));
    assert_eq!((cli.sampling.trace, cli.sampling.no_trace), (false, true));
    assert_eq!((cli.output.format.len(), cli.output.out), (1, Some("typed/a".into())));

    let cli = only(text, "-- ./app --keep");
    assert_eq!((cli.input.pid.len(), cli.input.command.len(), cli.output.keep), (0, 2, Some(1)));
}

#[test]
fn values_are_taken_as_they_are_usually_written() {
    let cli = only(
        "command = ['./app', '--out', 3]\ntrace = false\nhalf_life = 90\nmin-mapped = 99.5\nout = '-x'",
        "-q",
    );
    assert_eq!(cli.input.command, ["./app", "--out", "3"]);
    assert_eq!((cli.sampling.no_trace, cli.input.half_life), (true, Some(Duration::from_secs(90))));
    assert_eq!((cli.output.min_mapped, cli.output.out), (Some(99.5), Some("-x".into())));
}

#[test]
fn a_mistake_is_named_with_its_place_and_its_remedy() {
    for (text, expected) in [
        ("pid = 1\nintervall = '1s'", "unknown key `intervall`. The nearest known one is `interval`"),
        ("[target.web]\nUnit = 'a'", "in [target.web]: unknown key `Unit`. The nearest known one is `unit`"),
        ("[targets.web]\nunit = 'a'", "nearest known one is `target`"),
        ("[[target]]\nunit = 'a'", "such as [target.web]"),
        ("pid = 1\ninterval = 'soon'", "`interval`: invalid value 'soon'"),
        ("pid = 1\nresume = 'yes'", "use true or false"),
        ("pid = 1\nkeep = [1, 2]", "use one string or number"),
        ("pid = 1\nunit = 'a'", "cannot be used with"),
        ("keep = 1", "there is nothing to record"),
        ("pid = 1\nkeep = = 1", "line 2"),
        ("[target.'../x']\npid = 1", "can be a folder's"),
        ("[target.a]\npid = 1\nout = 'x'\n[target.b]\npid = 2\nout = './x'", "a and b both write to"),
    ] {
        assert!(complaint(text).contains(expected), "{text}: {}", complaint(text));
    }
    let scratch = Scratch::new();
    assert!(scratch.expect(2, "--config missing.toml", &[]).contains("missing.toml: No such file"));
    scratch.write("rate.toml", b"[target.a]\ninput = 'perf.data'\nfreq = 9");
    assert!(scratch.expect(2, "--config rate.toml", &[]).contains("error: a: -F, -c"));
}

#[test]
fn targets_are_recorded_side_by_side_and_one_that_fails_leaves_the_others() {
    let scratch = Scratch::new();
    let [one, two] = [1, 2].map(|release| Running::start(&mut Command::new(daemon(release))));
    let text = format!(
        "freq = 2000\nformat = 'llvm-text'\n[target.one]\npid = {0}\n[target.two]\npid = {1}\n[target.gone]\npid = 2147483647\n\
         [target.lost]\npid = {0}\nbinary = 'missing'",
        one.pid(),
        two.pid()
    );
    scratch.write("targets.toml", text.as_bytes());
    let recorder = Recorder(Running::start(
        scratch.command("--config targets.toml").stderr(std::process::Stdio::piped()),
    ));
    wait_for("the failure", || scratch.out("gone/summary.json").exists().then_some(()));
    wait_for("both profiles", || {
        recorder.0.signal(SIGUSR1);
        ["one", "two"].iter().all(|name| scratch.out(name).join("daemon.prof.txt").exists()).then_some(())
    });
    recorder.0.signal(SIGTERM);
    let said = recorder.expect(1);
    assert!(said.contains("error: gone: there is no process"), "{said}");
    assert!(said.contains("error: lost: cannot use --binary missing"), "{said}");
    assert_eq!(scratch.hot("one/daemon.prof.txt"), ["serve_release_1"]);
    assert_eq!(scratch.hot("two/daemon.prof.txt"), ["serve_release_2"]);
}

#[test]
fn a_target_whose_folder_cannot_be_made_does_not_stop_those_before_or_after_it() {
    let scratch = Scratch::new();
    let app = Builds::new().install(&scratch.path("app"), 1);
    recording(&scratch, "data", &[life(&app, 1, "hot_a", 300)]);
    scratch.write("targets.toml", b"input = 'data'\n[target.a]\n[target.b]\n[target.c]");
    scratch.shell("mkdir out; touch out/b");
    assert!(scratch.expect(1, "--config targets.toml", &[]).contains("error: b: "));
    assert!(scratch.out("a/app.afdo").exists() && scratch.out("c/app.afdo").exists());
}
