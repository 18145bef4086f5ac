//! The names that perf gives to the kernel's generic events.

use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_TASK_CLOCK, PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_RAW, PERF_TYPE_SOFTWARE,
};

// Each list is indexed by the kernel's number, and the first spelling is the one that perf prints.
const HARDWARE: &[&[&str]] = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];
const SOFTWARE: &[&[&str]] = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];
const CACHES: &[&[&str]] = &[
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC", "L2"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "bpu", "btb", "bpc"],
    &["node"],
];
const OPERATIONS: &[&[&str]] =
    &[&["loads", "load", "read"], &["stores", "store", "write"], &["prefetches", "prefetch"]];
const RESULTS: &[&[&str]] = &[&["refs", "Reference", "ops", "access"], &["misses", "miss"]];

/// The letters that may follow an event's colon.
pub const MODIFIERS: &str = "ukhIGHpPDeSWb";

fn number_of(name: &str, list: &[&[&str]]) -> Option<u64> {
    let position =
        list.iter().position(|spellings| spellings.iter().any(|known| known.eq_ignore_ascii_case(name)));
    position.map(|position| position as u64)
}

/// The type and config of a generic, cache or raw event.
pub fn parse(name: &str) -> Option<(u32, u64)> {
    let raw = || {
        let digits = name.strip_prefix('r')?;
        u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
    };
    (number_of(name, HARDWARE).map(|config| (PERF_TYPE_HARDWARE, config)))
        .or_else(|| Some((PERF_TYPE_SOFTWARE, number_of(name, SOFTWARE)?)))
        .or_else(|| Some((PERF_TYPE_HW_CACHE, parse_cache(name)?)))
        .or_else(|| Some((PERF_TYPE_RAW, raw()?)))
}

/// `CACHE[-OPERATION][-RESULT]`, where the defaults are loads and accesses.
fn parse_cache(name: &str) -> Option<u64> {
    let mut splits = name.match_indices('-').map(|(at, _)| name.split_at(at)).chain([(name, "")]);
    let (cache, rest) = splits.find_map(|(cache, rest)| Some((number_of(cache, CACHES)?, rest)))?;
    let mut words = rest.split('-').skip(1).peekable();
    let mut next_of =
        |list| words.next_if(|word| number_of(word, list).is_some()).and_then(|word| number_of(word, list));
    let config = cache | next_of(OPERATIONS).unwrap_or(0) << 8 | next_of(RESULTS).unwrap_or(0) << 16;
    words.next().is_none().then_some(config)
}

/// Whether the event of this type and config counts nanoseconds.
pub fn is_timer(kind: u32, config: u64) -> bool {
    kind == PERF_TYPE_SOFTWARE && config <= PERF_COUNT_SW_TASK_CLOCK.into()
}

/// The name of an event that its recording does not name.
pub fn describe(kind: u32, config: u64) -> String {
    let spelling =
        |list: &[&[&'static str]], number: u64, variant: usize| Some(list.get(number as usize)?[variant]);
    let cache = || {
        let missed = config >> 16 & 0xff == 1;
        let operation = spelling(OPERATIONS, config >> 8 & 0xff, missed.into())?;
        Some(format!(
            "{}-{operation}{}",
            spelling(CACHES, config & 0xff, 0)?,
            if missed { "-misses" } else { "" }
        ))
    };
    let name = match kind {
        // On hybrid machines the upper half says which kind of core.
        PERF_TYPE_HARDWARE => spelling(HARDWARE, config & 0xffff_ffff, 0).map(String::from),
        PERF_TYPE_SOFTWARE => spelling(SOFTWARE, config, 0).map(String::from),
        PERF_TYPE_HW_CACHE => cache(),
        PERF_TYPE_RAW => Some(format!("r{config:x}")),
        _ => None,
    };
    name.unwrap_or_else(|| format!("type{kind}-{config:#x}"))
}

/// Twins on a hybrid machine's kinds of core share a name:
/// `cpu_core/cycles/u` and `cpu_atom/cycles:u/` are both `cycles:u`.
fn without_core_kind(name: &str) -> String {
    let parts = name.split_once('/').and_then(|(pmu, rest)| Some((pmu, rest.rsplit_once('/')?)));
    match parts {
        Some((pmu, (event, modifiers)))
            if ["cpu_", "armv", "apple_"].iter().any(|kind| pmu.starts_with(kind)) =>
        {
            let modifiers = modifiers.trim_start_matches(':');
            format!("{event}{}{modifiers}", if modifiers.is_empty() { "" } else { ":" })
        }
        _ => name.into(),
    }
}

/// The name under which the counts of `event` add up, with those of other recordings too. Modifiers and
/// rates do not change what a sample in user mode means, so they go unless they tell it from `others`.
pub fn series_name<'a>(event: &str, mut others: impl Iterator<Item = &'a str>) -> String {
    let plain = |event: &str| {
        let head = event.split([':', '/']).next().unwrap_or_default();
        let is_modified =
            |(_, letters): &(&str, &str)| letters.chars().all(|letter| MODIFIERS.contains(letter));
        match parse(head) {
            Some((kind, config)) => describe(kind, config),
            _ => event.rsplit_once(':').filter(is_modified).map_or(event, |(name, _)| name).into(),
        }
    };
    let event = without_core_kind(event);
    let is_alike = |other: String| other != event && plain(&other) == plain(&event);
    if others.any(|other| is_alike(without_core_kind(other))) { event } else { plain(&event) }
}

/// Whether the `-e` options `lists` are none, or name a recorded event, with or without its modifiers.
pub fn is_listed(event: &str, lists: &[String]) -> bool {
    let event = without_core_kind(event);
    let bare = event.split([':', '/']).next().unwrap_or_default();
    let names_it = |name: &str| {
        without_core_kind(name) == event
            || series_name(name, std::iter::empty()) == event
            || name == bare
            || parse(name).is_some_and(|known| Some(known) == parse(bare))
    };
    lists.is_empty() || lists.iter().any(|list| names_it(list) || list.split(',').any(names_it))
}

/// How closely an event follows executions, which are what a compiler wants. Higher is closer.
pub fn suitability(name: &str) -> u8 {
    let name = name.to_ascii_lowercase();
    let ranks = [
        ("mis", 0),
        ("stall", 0),
        ("taken", 4),
        ("inst", 5),
        ("branch", 3),
        ("cycles", 3),
        ("cpu-clock", 2),
        ("task-clock", 1),
    ];
    let rank = ranks.iter().find(|(word, _)| name.contains(word)).map_or(0, |&(_, rank)| rank);
    if name.contains("br") { rank.min(3) } else { rank }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_give_the_kernels_numbers() {
        assert_eq!(parse("cpu-cycles"), Some((0, 0)));
        assert_eq!(parse("branch-misses"), Some((0, 5)));
        assert_eq!(parse("cs"), Some((1, 3)));
        assert_eq!(parse("L1-icache-load-misses"), Some((3, 0x1_0001)));
        assert_eq!(parse("dTLB-stores"), Some((3, 0x103)));
        assert_eq!(parse("LLC-misses"), Some((3, 0x1_0002)));
        assert_eq!(parse("r20c4"), Some((4, 0x20c4)));
        assert_eq!(parse("LLC-nonsense"), None);
    }

    #[test]
    fn every_described_event_parses_back() {
        let caches = (0..7)
            .flat_map(|cache| (0..3).flat_map(move |op| [0, 1].map(|miss| cache | op << 8 | miss << 16)));
        let all =
            (0..10).map(|n| (0, n)).chain((0..12).map(|n| (1, n))).chain(caches.map(|config| (3, config)));
        for (kind, config) in all {
            assert_eq!(parse(&describe(kind, config)), Some((kind, config)));
        }
    }

    #[test]
    fn hybrid_twins_share_a_name() {
        assert_eq!(without_core_kind("cpu_core/cycles:ppp/"), "cycles:ppp");
        assert_eq!(without_core_kind("cpu_atom/cycles/ppp"), "cycles:ppp");
        assert_eq!(without_core_kind("cs_etm/autofdo/u"), "cs_etm/autofdo/u");
    }

    #[test]
    fn spellings_of_one_event_add_up_unless_a_recording_has_both() {
        let alone = ["cpu-clock", "cpu-clock:uH", "cpu-clock/freq=99/u"]
            .map(|name| series_name(name, [name, "cycles"].into_iter()));
        assert_eq!(alone, ["cpu-clock"; 3]);
        assert_eq!(series_name("cpu_atom/cpu-cycles/P", ["cpu_core/cpu-cycles/P"].into_iter()), "cycles");
        assert_eq!(series_name("cycles:u", ["cycles:k"].into_iter()), "cycles:u");
        assert_eq!(series_name("sched:sched_switch", std::iter::empty()), "sched:sched_switch");
        assert!(
            is_listed("br_inst_exec", &["br_inst_exec:pp".into()])
                && is_listed("cpu-clock", &["cpu-clock:u".into()])
        );
    }

    #[test]
    fn misses_never_outrank_executions() {
        let order = ["branch-misses", "task-clock", "cpu-clock:u", "cycles", "instructions"].map(suitability);
        assert!(order.is_sorted_by(|a, b| a < b), "{order:?}");
        assert!(suitability("branch-instructions") < suitability("instructions"));
    }
}
