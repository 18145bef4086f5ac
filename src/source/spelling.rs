//! Events as `perf record -e` spells them: `cycles:u`, `L1-icache-misses`, `r20c4`, `cpu/event=0xc4,umask=0x20/pp`.

use anyhow::{Context, bail, ensure};
use perf_event_open_sys::bindings as sys;

use super::machine::{Machine, Pmu, cpu_list};
use crate::perf::names;

/// How often an event samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// So many times in a second of running.
    Frequency(u64),
    /// Once in so many occurrences.
    Period(u64),
}

/// One event on one PMU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counter {
    /// Its name in the summary. Twins on the kinds of core of a hybrid machine share one.
    pub name: String,
    /// The attr's `type`.
    pub kind: u32,
    /// The attr's `config` to `config3`.
    pub config: [u64; 4],
    /// The CPUs that have it, if not all.
    pub cpus: Option<Vec<u32>>,
    /// The letters after its colon.
    pub modifiers: String,
    /// Its own rate, which wins over `-F` and `-c`.
    pub rate: Option<Rate>,
    /// Whether it records branch stacks.
    pub branches: bool,
}

impl Counter {
    /// Whether it counts nanoseconds.
    pub fn is_timer(&self) -> bool {
        names::is_timer(self.kind, self.config[0])
    }
}

/// The counters of one `-e` option, which may list several events.
pub fn parse(list: &str, machine: &Machine) -> anyhow::Result<Vec<Counter>> {
    let (mut counters, mut rest) = (Vec::new(), list.trim());
    while !rest.is_empty() {
        // Each member of a group samples by itself, so the braces only share modifiers.
        let (members, after) =
            rest.strip_prefix('{').and_then(|group| group.split_once('}')).unwrap_or(("", rest));
        let mut in_terms = false;
        let ends = |c: char| {
            in_terms ^= c == '/';
            c == ',' && !in_terms
        };
        let (event, next) = after.split_once(ends).unwrap_or((after, ""));
        let mut parsed =
            if members.is_empty() { parse_event(event.trim(), machine)? } else { parse(members, machine)? };
        for member in parsed.iter_mut().filter(|_| !members.is_empty()) {
            member.modifiers += modifiers(event.trim_start_matches(':'))?;
        }
        counters.extend(parsed);
        rest = next.trim();
    }
    ensure!(!counters.is_empty(), "-e needs the name of an event");
    Ok(counters)
}

fn modifiers(letters: &str) -> anyhow::Result<&str> {
    let unknown = letters.chars().find(|&letter| !names::MODIFIERS.contains(letter));
    ensure!(
        unknown.is_none(),
        "`{letters}` is not a list of modifiers such as `u` or `pp`; tracepoints are not supported"
    );
    Ok(letters)
}

fn parse_event(event: &str, machine: &Machine) -> anyhow::Result<Vec<Counter>> {
    let (head, terms, letters) = match event.split_once('/') {
        Some((head, rest)) => {
            let (terms, letters) =
                rest.split_once('/').with_context(|| format!("event `{event}` lacks its closing slash"))?;
            (head, terms, letters.trim_start_matches(':'))
        }
        None => event.split_once(':').map_or((event, "", ""), |(head, letters)| (head, "", letters)),
    };
    let base = Counter { name: event.into(), modifiers: modifiers(letters)?.into(), ..Counter::default() };
    let on = |pmu: &Pmu| Counter { kind: pmu.kind, cpus: pmu.cpus.clone(), ..base.clone() };
    let mut found: Vec<(Counter, Option<&Pmu>, String)> = Vec::new();
    if let Some(pmu) = machine.pmus.iter().find(|pmu| pmu.name == head && event.contains('/')) {
        found.push((on(pmu), Some(pmu), terms.into()));
    } else if let Some((kind, config)) = names::parse(head) {
        let twins: Vec<_> = machine.core_pmus().collect();
        if kind == sys::PERF_TYPE_SOFTWARE || twins.len() < 2 {
            found.push((
                Counter { kind, config: [config, 0, 0, 0], ..base.clone() },
                twins.first().copied(),
                terms.into(),
            ));
        } else {
            found.extend(twins.into_iter().map(|pmu| (on(pmu), Some(pmu), format!("{head},{terms}"))));
        }
    } else {
        let owners = machine.pmus.iter().filter(|pmu| pmu.events.contains_key(&head.to_ascii_lowercase()));
        found.extend(owners.map(|pmu| (on(pmu), Some(pmu), format!("{head},{terms}"))));
    }
    ensure!(
        !found.is_empty(),
        "this machine has no event or PMU called `{head}`. Use a generic name such as cpu-clock or cycles, \
         or the numbers that `perf list --details` gives for it, as in cpu/event=0xc4,umask=0x20/"
    );
    let complete = |(mut counter, pmu, terms): (Counter, _, String)| {
        apply_terms(&mut counter, pmu, &terms, machine)
            .with_context(|| format!("in event `{event}`"))
            .map(|()| counter)
    };
    found.into_iter().map(complete).collect()
}

fn apply_terms(
    counter: &mut Counter,
    pmu: Option<&Pmu>,
    terms: &str,
    machine: &Machine,
) -> anyhow::Result<()> {
    for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
        let (key, text) = term.split_once('=').unwrap_or((term, "1"));
        let value = || {
            let parsed =
                text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
            parsed.with_context(|| format!("`{text}` is not a number"))
        };
        let alias = pmu.and_then(|pmu| pmu.events.get(&key.to_ascii_lowercase())).filter(|_| key == term);
        if let Some(word) = config_word(key) {
            counter.config[word] = value()?;
        } else if key == "name" {
            counter.name = text.trim_matches(['\'', '"']).into();
        } else if key == "period" || key == "freq" {
            ensure!(value()? > 0, "{key} must be above zero");
            counter.rate =
                Some(if key == "freq" { Rate::Frequency(value()?) } else { Rate::Period(value()?) });
        } else if let Some(format) = pmu.and_then(|pmu| pmu.formats.get(key)) {
            place(&mut counter.config, format, value()?)
                .with_context(|| format!("{text} does not fit `{key}`"))?;
        } else if let Some(alias) = alias {
            apply_terms(counter, pmu, alias, machine)?;
        } else if let (Some((kind, config)), Some(pmu)) = (names::parse(term), pmu) {
            counter.config[0] = config;
            if kind != sys::PERF_TYPE_RAW {
                // On a hybrid machine a generic event names its PMU in the upper half of its config.
                let is_hybrid = machine.core_pmus().count() > 1;
                (counter.kind, counter.config[0]) =
                    (kind, config | if is_hybrid { u64::from(pmu.kind) << 32 } else { 0 });
            }
        } else {
            let known = pmu.map(|pmu| pmu.formats.keys().map(|key| format!("{key}, ")).collect::<String>());
            bail!(
                "`{key}` is not one of the terms {}config, name, period and freq",
                known.unwrap_or_default()
            );
        }
    }
    Ok(())
}

fn config_word(name: &str) -> Option<usize> {
    ["config", "config1", "config2", "config3"].iter().position(|&known| known == name)
}

/// Spreads `value` over the bits that a format such as `config:0-7,32-35` lists.
fn place(config: &mut [u64; 4], format: &str, mut value: u64) -> Option<()> {
    let (word, bits) = format.split_once(':')?;
    let word = &mut config[config_word(word)?];
    for bit in cpu_list(bits)? {
        let mask = 1u64.checked_shl(bit)?;
        *word = *word & !mask | (mask * (value & 1));
        value >>= 1;
    }
    (value == 0).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(pmus: &[(&str, u32)]) -> Machine {
        let table =
            |rows: &[(&str, &str)]| rows.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let pmu = |&(name, kind): &(&str, u32)| Pmu {
            name: name.into(),
            kind,
            cpus: (name != "cpu").then(|| vec![kind]),
            formats: table(&[
                ("event", "config:0-7,32-35"),
                ("umask", "config:8-15"),
                ("inv", "config:23"),
                ("ldlat", "config1:0-15"),
            ]),
            events: table(&[("mem-loads", "event=0xcd,umask=0x1,ldlat=3")]),
            ..Pmu::default()
        };
        Machine { pmus: pmus.iter().map(pmu).collect(), ..Machine::default() }
    }

    fn numbers(list: &str, machine: &Machine) -> Vec<(u32, u64, u64, String)> {
        parse(list, machine)
            .unwrap()
            .into_iter()
            .map(|c| (c.kind, c.config[0], c.config[1], c.modifiers))
            .collect()
    }

    #[test]
    fn terms_go_where_the_pmus_formats_say() {
        let plain = machine(&[("cpu", 4)]);
        assert_eq!(
            numbers("cpu/event=0x1c4,umask=0x20,inv/upp", &plain),
            [(4, 0x1_0080_20c4, 0, "upp".into())]
        );
        assert_eq!(numbers("cpu/mem-loads,ldlat=30/P", &plain), [(4, 0x1cd, 30, "P".into())]);
        assert_eq!(numbers("mem-loads", &plain), [(4, 0x1cd, 3, String::new())]);
        let named = &parse("cpu/event=1,name='taken',period=1000/", &plain).unwrap()[0];
        assert_eq!((named.name.as_str(), named.rate), ("taken", Some(Rate::Period(1000))));
    }

    #[test]
    fn lists_and_groups_give_one_counter_for_each_event() {
        let found = numbers(
            "{cycles,cpu/event=2,umask=1/}:u, page-faults/period=5/,r20c4:k",
            &machine(&[("cpu", 4)]),
        );
        assert_eq!(
            found,
            [
                (0, 0, 0, "u".into()),
                (4, 0x102, 0, "u".into()),
                (1, 2, 0, String::new()),
                (4, 0x20c4, 0, "k".into())
            ]
        );
    }

    #[test]
    fn a_generic_event_has_a_twin_on_each_kind_of_core() {
        let hybrid = machine(&[("cpu_atom", 10), ("cpu_core", 4)]);
        let twins: Vec<_> = parse("instructions", &hybrid)
            .unwrap()
            .into_iter()
            .map(|c| (c.kind, c.config[0], c.cpus))
            .collect();
        assert_eq!(twins, [(0, 10 << 32 | 1, Some(vec![10])), (0, 4 << 32 | 1, Some(vec![4]))]);
        assert_eq!(parse("cpu-clock", &hybrid).unwrap().len(), 1);
    }

    #[test]
    fn mistakes_are_named() {
        let error = |list| format!("{:#}", parse(list, &machine(&[("cpu", 4)])).unwrap_err());
        assert!(error("cycels").contains("no event or PMU called `cycels`"));
        assert!(error("cpu/umask=0x100/").contains("0x100 does not fit `umask`"));
        assert!(error("cpu/evnt=1/").contains("`evnt` is not one of the terms event, inv"));
        assert!(error("cpu/event=1").contains("closing slash"));
        assert!(error("sched:sched_switch").contains("tracepoints"));
        assert!(error("").contains("needs the name"));
    }
}
