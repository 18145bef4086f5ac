//! What a machine offers for sampling, as plain data, so that choices can be tested without the hardware.

use std::collections::BTreeMap;
use std::path::Path;

/// Who designed the CPU, which decides what raw event numbers mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the makers' names")]
pub enum Vendor {
    Intel,
    Amd,
    Arm,
    #[default]
    Other,
}

/// One entry of `/sys/bus/event_source/devices`.
#[derive(Clone, Debug, Default)]
pub struct Pmu {
    /// Its name, such as `cpu` or `cpu_atom`.
    pub name: String,
    /// The `type` of its events.
    pub kind: u32,
    /// The CPUs that it covers, if it is the PMU of one kind of core.
    pub cpus: Option<Vec<u32>>,
    /// How many branches its hardware records; zero if none.
    pub branch_depth: u32,
    /// The kernel's name for the microarchitecture, on Intel.
    pub model: String,
    /// Where each term goes, such as `umask` to `config:8-15`.
    pub formats: BTreeMap<String, String>,
    /// Its named events, such as `br_retired` for `event=0x21`.
    pub events: BTreeMap<String, String>,
}

impl Pmu {
    /// Whether it counts what a core does.
    fn is_core(&self) -> bool {
        self.name == "cpu" || self.cpus.is_some()
    }
}

/// A machine.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// Its CPU's maker.
    pub vendor: Vendor,
    /// The CPUs that are online.
    pub cpus: Vec<u32>,
    /// Its PMUs, by name.
    pub pmus: Vec<Pmu>,
    /// The most samples per second that the kernel allows.
    pub max_rate: u64,
}

impl Machine {
    /// The machine that we run on.
    pub fn read() -> Self {
        let cpu_info = text(Path::new("/proc/cpuinfo"));
        let makers = [
            ("GenuineIntel", Vendor::Intel),
            ("AuthenticAMD", Vendor::Amd),
            ("CPU implementer", Vendor::Arm),
        ];
        let directories =
            Path::new("/sys/bus/event_source/devices").read_dir().into_iter().flatten().flatten();
        let mut pmus: Vec<_> = directories.map(|entry| read_pmu(&entry.path())).collect();
        pmus.sort_by(|a, b| a.name.cmp(&b.name));
        let every_cpu = || (0..std::thread::available_parallelism().map_or(1, usize::from) as u32).collect();
        Self {
            vendor: makers
                .iter()
                .find(|(mark, _)| cpu_info.contains(mark))
                .map_or(Vendor::Other, |maker| maker.1),
            cpus: cpu_list(&text(Path::new("/sys/devices/system/cpu/online"))).unwrap_or_else(every_cpu),
            pmus,
            max_rate: sysctl("perf_event_max_sample_rate").map_or(100_000, |rate| rate.max(1) as u64),
        }
    }

    /// The PMUs of its cores: none in most VMs, and one for each kind of core on a hybrid machine.
    pub fn core_pmus(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core())
    }
}

/// The value of `kernel.NAME`.
pub fn sysctl(name: &str) -> Option<i64> {
    text(&Path::new("/proc/sys/kernel").join(name)).parse().ok()
}

fn read_pmu(directory: &Path) -> Pmu {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let files = |folder: &str| {
        let paths =
            directory.join(folder).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        paths.map(|path| (name(&path), text(&path))).collect()
    };
    Pmu {
        name: name(directory),
        kind: text(&directory.join("type")).parse().unwrap_or(u32::MAX),
        cpus: cpu_list(&text(&directory.join("cpus"))),
        branch_depth: text(&directory.join("caps/branches")).parse().unwrap_or(0),
        model: text(&directory.join("caps/pmu_name")),
        formats: files("format"),
        events: files("events"),
    }
}

fn text(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// The numbers of a list such as `0-3,8`.
pub(super) fn cpu_list(list: &str) -> Option<Vec<u32>> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    Some(list.split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}
