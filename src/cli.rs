//! The command line, as it is typed. [`Settings`](crate::settings::Settings) is what it comes to.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Parser, Subcommand, value_parser};

use crate::format::Format;
use crate::source::plan::CallGraph;

/// The options that say what to record. A recording has one of them.
pub const WAYS_IN: [&str; 6] = ["pid", "unit", "cgroup", "input", "stdin", "command"];

/// The output folder, unless the user names one.
pub const DEFAULT_OUT: &str = "afdo-profiles";

const EXAMPLES: &str = "\
Examples:
  afdo-live -- ./app input.txt          Profile a command from start to end
  afdo-live --pid 1234                  Attach; `kill -USR1` writes a profile at once
  afdo-live --unit nginx --resume       Follow a service across its restarts
  perf record -b -o - ./app | afdo-live --stdin
  afdo-live --input perf.data --binary ./app --format gcc

Then rebuild with the flag that it prints, such as
  clang -O2 -fprofile-sample-use=afdo-profiles/app.prof ...
  gcc -O2 -fauto-profile=afdo-profiles/app.afdo ...

Exit status: 0 if a usable profile was written, 1 if none could be, 2 for a wrong call.
A launched command's own failure is passed on.";

/// Keeps a fresh AutoFDO profile of a running program on disk, for GCC, Clang and rustc
#[derive(Debug, Parser)]
#[command(name = "afdo-live", version, after_help = EXAMPLES, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(subcommand_value_name = "TASK", subcommand_help_heading = "Other tasks")]
pub struct Cli {
    /// What to do instead of recording.
    #[command(subcommand)]
    pub task: Option<Task>,
    /// What to record.
    #[command(flatten)]
    pub input: InputArgs,
    /// What to write.
    #[command(flatten)]
    pub output: OutputArgs,
    /// How to sample.
    #[command(flatten)]
    pub sampling: SamplingArgs,
}

/// What the program does besides recording.
#[derive(Debug, Subcommand)]
pub enum Task {
    /// Add up the counts of several runs or hosts, by build id, and write profiles
    Merge(Box<MergeArgs>),
    /// Say what this machine and a binary allow, and how to get more
    Doctor(DoctorArgs),
    /// Explain an output folder: verdicts, hot code, and whether huge pages or reordering would help
    Report(ReportArgs),
    /// Print the man page, or the completions for a shell
    Generate {
        /// What to print
        what: Generated,
    },
}

/// What to examine besides the machine.
#[derive(Debug, Args)]
#[command(about = None, after_help = "Exit status: 1 if no profile could be made as things stand, else 0.")]
pub struct DoctorArgs {
    /// A program or library to be profiled
    pub binary: Option<PathBuf>,
    /// Also look here for its debug file. Repeatable
    #[arg(long, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
    /// Ask the servers in DEBUGINFOD_URLS for it, if it is not on this machine
    #[arg(long)]
    pub debuginfod: bool,
}

/// The folder to explain, and how.
#[derive(Debug, Args)]
#[command(about = None)]
pub struct ReportArgs {
    /// An output folder, from this machine or another
    #[arg(value_name = "DIR", default_value = DEFAULT_OUT)]
    pub folder: PathBuf,
    /// Also write a self-contained page, with a flame graph and a heat map of the text
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Print every binary, and the functions on each page of its text
    #[arg(long)]
    pub all: bool,
}

/// What can be made from this definition.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Generated {
    /// The man page
    Man,
    /// Completions for Bash
    Bash,
    /// Completions for Zsh
    Zsh,
    /// Completions for fish
    Fish,
}

/// The folders to add up.
#[derive(Debug, Args)]
#[command(about = None)]
pub struct MergeArgs {
    /// Output folders, rolls of their history, or files of counts
    #[arg(value_name = "DIR", required_unless_present = "weighted")]
    pub inputs: Vec<PathBuf>,
    /// Another input, whose counts are multiplied by WEIGHT. Repeatable
    #[arg(short, long, value_name = "WEIGHT,DIR", value_parser = weighted)]
    pub weighted: Vec<(f64, PathBuf)>,
    /// What to write.
    #[command(flatten)]
    pub output: OutputArgs,
}

/// The ways in, and how long to record.
#[derive(Debug, Args)]
#[command(next_help_heading = "What to record", about = None)]
#[command(group(ArgGroup::new("way-in").args(WAYS_IN)))]
#[command(group(ArgGroup::new("what").required(true).multiple(true).args(WAYS_IN).arg("config")))]
pub struct InputArgs {
    /// Attach to a running process, with all its threads and children. Repeatable
    #[arg(short, long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=i32::MAX.into()))]
    pub pid: Vec<u32>,
    /// Follow all processes of a systemd unit, across its restarts. Waits if it is not running
    #[arg(short, long, value_name = "NAME", value_parser = unit_name)]
    pub unit: Option<String>,
    /// Follow all processes of a cgroup, such as a container's. Waits if it does not exist
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<PathBuf>,
    /// Convert a file that `perf record` wrote. Repeatable
    #[arg(short, long, value_name = "FILE", num_args = 1..)]
    pub input: Vec<PathBuf>,
    /// Read the stream of `perf record -o -` while it runs
    #[arg(long)]
    pub stdin: bool,
    /// Launch a command, and record it from its first instruction
    #[arg(last = true)]
    pub command: Vec<OsString>,
    /// Read these options, and a list of targets, from a TOML file. The command line wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Time between rolls, each of which publishes all that has been counted [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub interval: Option<Duration>,
    /// Stop after this long, and end a launched command [default: when the target or input ends]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub duration: Option<Duration>,
    /// Go on from the counts that are in the output folder
    #[arg(long)]
    pub resume: bool,
    /// Let old behaviour fade: counts of this age weigh half [default: they never fade]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub half_life: Option<Duration>,
}

impl InputArgs {
    /// Whether one of [`WAYS_IN`] is set.
    pub fn has_way_in(&self) -> bool {
        let lists = self.pid.len() + self.input.len() + self.command.len();
        lists > 0 || self.unit.is_some() || self.cgroup.is_some() || self.stdin
    }
}

/// What to write, and where.
#[derive(Debug, Args)]
#[command(next_help_heading = "What to write", about = None)]
pub struct OutputArgs {
    /// The output folder [default: afdo-profiles]
    #[arg(short, long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Formats, separated by commas [default: that of the compiler that built each binary]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub format: Vec<Format>,
    /// The major release of GCC that will read the profile [default: the one that built the binary]
    #[arg(long, value_name = "N", value_parser = gcc_release)]
    pub gcc_version: Option<u32>,
    /// Profile only this binary, and read it from here. Repeatable
    #[arg(long, value_name = "PATH")]
    pub binary: Vec<PathBuf>,
    /// Also look here for binaries and debug files, by build id or name. Repeatable
    #[arg(long, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
    /// Ask the servers in DEBUGINFOD_URLS for debug files that are not on this machine
    #[arg(long)]
    pub debuginfod: bool,
    /// Keep each function's counts apart by caller, in LLVM's formats
    #[arg(long)]
    pub context_sensitive: bool,
    /// Write functions that share a name as #file#name, for openEuler's GCC
    #[arg(long)]
    pub qualified_names: bool,
    /// The least share of samples that must lie in a known mapping [default: 95]
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    pub min_mapped: Option<f64>,
    /// Rolls kept in history/ [default: 10]
    #[arg(long, value_name = "N")]
    pub keep: Option<usize>,
    /// The most that the output folder may hold; the oldest rolls go first [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    pub quota: Option<ByteSize>,
    /// Store counts for `merge`, and read no debug information
    #[arg(long)]
    pub counts_only: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    pub quiet: bool,
}

/// How to sample, and what to do with stacks.
#[derive(Debug, Args)]
#[command(next_help_heading = "How to sample", about = None)]
pub struct SamplingArgs {
    /// An event, spelt as for `perf record`. Repeatable [default: the best that the machine has]
    #[arg(short, long)]
    pub event: Vec<String>,
    /// Samples a second [default: within 1% cost when attached, denser for a command]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = frequency, conflicts_with = "count")]
    pub freq: Option<u64>,
    /// Occurrences of the event between samples
    #[arg(short, long, value_name = "PERIOD", value_parser = value_parser!(u64).range(1..1 << 63))]
    pub count: Option<u64>,
    /// Record the CPU's branch stacks with the events of -e
    #[arg(short, long)]
    pub branch_any: bool,
    /// Stacks: none, fp, lbr or dwarf[,BYTES] [default: dwarf,4096, or none with branch records]
    #[arg(long, value_name = "MODE")]
    pub call_graph: Option<CallGraph>,
    /// Make branch traces in software, which pauses threads briefly [default: for a command, without branch hardware]
    #[arg(long, overrides_with = "no_trace")]
    pub trace: bool,
    /// Make no software traces
    #[arg(long)]
    pub no_trace: bool,
    /// The share of the target's time that tracing may cost [default: 1 when attached]
    #[arg(long, value_name = "PERCENT", value_parser = budget)]
    pub trace_budget: Option<f64>,
    /// Memory for completing truncated stacks; 0 turns that off [default: 8MiB]
    #[arg(long, value_name = "SIZE")]
    pub join_cache: Option<ByteSize>,
    /// How many frames two stacks must share to be joined [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    pub join_frames: Option<u16>,
    /// Keep each joined stack also as it was, under an [unjoined] root
    #[arg(long)]
    pub keep_unjoined: bool,
}

/// A time such as `90s` or `10m`. A bare number is seconds.
fn time(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    time.filter(|time| (Duration::from_millis(1)..LONGEST).contains(time))
        .ok_or("use a time such as 500ms, 90s or 10m".into())
}

/// A unit's full name. As for systemctl, one without a type is a service.
fn unit_name(text: &str) -> Result<String, String> {
    const WITH_PROCESSES: [&str; 6] = ["service", "scope", "slice", "socket", "mount", "swap"];
    const WITHOUT: [&str; 5] = ["target", "timer", "path", "device", "automount"];
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
    match text.rsplit_once('.').map_or("", |(_, kind)| kind) {
        _ if text.is_empty() || !text.chars().all(is_allowed) => {
            Err("use a name that `systemctl list-units` shows, such as nginx; a path goes to --cgroup".into())
        }
        kind if WITHOUT.contains(&kind) => Err(format!("a {kind} has no processes; name its service")),
        kind if WITH_PROCESSES.contains(&kind) => Ok(text.into()),
        _ => Ok(format!("{text}.service")),
    }
}

fn percent(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("use a percentage from 0 to 100".into())
}

fn budget(text: &str) -> Result<f64, String> {
    let allowed = percent(text).ok().filter(|&percent| percent >= 0.0001);
    allowed.ok_or("use a percentage from 0.0001 to 100; --no-trace turns tracing off".into())
}

fn weighted(text: &str) -> Result<(f64, PathBuf), String> {
    let parts = text.split_once(',').and_then(|(weight, path)| Some((weight.parse().ok()?, path.into())));
    parts
        .filter(|(weight, _)| (1e-9..=1e9).contains(weight))
        .ok_or("use a number above zero, a comma and a folder, such as 2.5,hosts/web1".into())
}

fn frequency(text: &str) -> Result<u64, String> {
    let hertz = if text == "max" { Some(u64::MAX) } else { text.parse().ok() };
    hertz.filter(|&hertz| hertz > 0).ok_or("use a whole number above zero, or max".into())
}

/// A release such as `14` or `14.2.0`.
fn gcc_release(text: &str) -> Result<u32, String> {
    let major = text.split('.').next().and_then(|major| major.parse().ok());
    major
        .filter(|major| (5..100).contains(major))
        .ok_or("use GCC's major release, such as 12 or 16, not the version of its file format".into())
}
