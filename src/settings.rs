//! The validated settings of a run, with every default filled in.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::address::Pid;
use crate::binary::Binary;
use crate::binary::chosen::Chosen;
use crate::binary::search::Search;
use crate::cli::{Cli, DEFAULT_OUT, InputArgs, MergeArgs, OutputArgs, SamplingArgs};
use crate::output::{folder, publish};
use crate::source::machine::Machine;
use crate::source::plan::{self, Rate, Sampling};
use crate::source::{Group, Inheritance, Source, Target};
use crate::{export, ingest, merge, stack};

/// Marks an error as the fault of the call, which has an exit status of its own.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct WrongCall(pub anyhow::Error);

/// What each stage is to do.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What tells this target from the others of a configuration file.
    pub name: Option<String>,
    /// Where samples come from.
    pub source: Source,
    /// How they are counted.
    pub ingest: ingest::Settings,
    /// What is published.
    pub publish: publish::Settings,
    /// The output folder.
    pub folder: folder::Settings,
    /// Whether to go on from the counts in it.
    pub resume: bool,
    /// The time between rolls.
    pub interval: Duration,
    /// When to stop.
    pub duration: Option<Duration>,
}

impl Settings {
    /// Checks a command line, and opens the binaries that it names.
    pub fn new(name: Option<String>, cli: Cli, inheritance: Inheritance) -> anyhow::Result<Self> {
        let Cli { input, output, sampling, .. } = cli;
        let source = source(&input, &sampling, output.context_sensitive, inheritance).map_err(WrongCall)?;
        let events = if matches!(source, Source::Live(..)) { Vec::new() } else { sampling.event };
        let publish = publish::Settings { events, half_life: input.half_life, ..publish_settings(&output)? };
        let defaults = stack::Settings::default();
        let stacks = stack::Settings {
            cache_bytes: sampling.join_cache.map_or(defaults.cache_bytes, |size| size.as_u64() as usize),
            matching_frames: sampling.join_frames.map_or(defaults.matching_frames, usize::from),
            keep_originals: sampling.keep_unjoined,
        };
        Ok(Self {
            name,
            source,
            ingest: ingest::Settings {
                chosen: publish.chosen.clone(),
                search: publish.search.clone(),
                stacks,
                contexts: output.context_sensitive,
            },
            publish,
            folder: folder_settings(&output),
            resume: input.resume,
            interval: input.interval.unwrap_or(Duration::from_secs(60)),
            duration: input.duration,
        })
    }
}

fn source(
    input: &InputArgs,
    args: &SamplingArgs,
    contexts: bool,
    inheritance: Inheritance,
) -> anyhow::Result<Source> {
    let sampling = Sampling {
        events: args.event.clone(),
        rate: args.freq.map(Rate::Frequency).or(args.count.map(Rate::Period)),
        call_graph: args.call_graph,
        branches: args.branch_any,
        trace: (args.trace || args.no_trace).then_some(args.trace),
        trace_budget: args.trace_budget.map(|percent| percent / 100.0),
        contexts,
    };
    if input.stdin || !input.input.is_empty() {
        let is_set =
            sampling.rate.is_some() || sampling.call_graph.is_some() || sampling.branches || args.trace;
        ensure!(
            !is_set,
            "-F, -c, -b, --call-graph and --trace say how to record, and this recording is perf's. Give them to `perf record`"
        );
        return Ok(if input.stdin { Source::Stdin } else { Source::Files(input.input.clone()) });
    }
    plan::plans(&Machine::read(), &sampling)?;
    let target = match input.unit.clone().map(Group::Unit).or(input.cgroup.clone().map(Group::Path)) {
        Some(group) => Target::Group(group),
        None if input.command.is_empty() => Target::Processes(input.pid.iter().copied().map(Pid).collect()),
        None => Target::Command(input.command.clone(), inheritance),
    };
    Ok(Source::Live(target, sampling))
}

/// Checks the command line of `merge`, and opens the binaries that it names.
pub fn of_merge(args: MergeArgs) -> anyhow::Result<merge::Settings> {
    Ok(merge::Settings {
        inputs: args.inputs.into_iter().map(|path| (1.0, path)).chain(args.weighted).collect(),
        publish: publish_settings(&args.output)?,
        folder: folder_settings(&args.output),
    })
}

fn folder_settings(output: &OutputArgs) -> folder::Settings {
    folder::Settings {
        path: output.out.clone().unwrap_or(DEFAULT_OUT.into()),
        keep: output.keep.unwrap_or(10),
        quota: output.quota.map_or(1 << 30, |size| size.as_u64()),
    }
}

fn publish_settings(output: &OutputArgs) -> anyhow::Result<publish::Settings> {
    let open = |path: &PathBuf| {
        let context = || {
            format!(
                "cannot use --binary {}, which must be the executable or library that ran",
                path.display()
            )
        };
        let binary = Binary::open(path).with_context(context)?;
        anyhow::ensure!(
            !binary.is_debug_file(),
            "{}: it is a debug file, which has no code. Give its folder with --debug-dir",
            context()
        );
        Ok(Arc::new(binary))
    };
    if let Some(missing) = output.debug_dir.iter().find(|directory| !directory.is_dir()) {
        log::warn!("--debug-dir {} is not a folder", missing.display());
    }
    Ok(publish::Settings {
        chosen: Chosen(output.binary.iter().map(open).collect::<anyhow::Result<_>>()?),
        search: Search { debug_dirs: output.debug_dir.clone(), debuginfod: output.debuginfod },
        export: export::Options {
            formats: output.format.clone(),
            gcc_version: output.gcc_version,
            qualified_names: output.qualified_names,
            context_sensitive: output.context_sensitive,
            occurrences: false,
        },
        events: Vec::new(),
        min_mapped: output.min_mapped.unwrap_or(95.0),
        counts_only: output.counts_only,
        half_life: None,
    })
}
