//! Unwinding and joining, on real recordings. Short copies are judged against whole ones of the same
//! samples, and whole ones against perf and the programs' source. `--nocapture` shows the figures.

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use afdo_live::address::{FileOffset, RuntimeAddress};
use afdo_live::binary::dwarf::DebugInfo;
use afdo_live::binary::identity::BinaryId;
use afdo_live::binary::search::Search;
use afdo_live::binary::symbols::Symbols;
use afdo_live::binary::{Binary, Module, Place};
use afdo_live::counts::Weight;
use afdo_live::format::folded::{Folded, name_frames};
use afdo_live::perf::event::Event;
use afdo_live::perf::header::FileHeader;
use afdo_live::perf::record::{Header, Mmap, Record};
use afdo_live::perf::sample::Sample;
use afdo_live::stack::tree::{CallTree, Mark};
use afdo_live::stack::{self, Settings, Stack, StackCopy, Stacks, Statistics};
use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;
use support::recorder::Scratch;
use support::{CLANG, CLANG_FLAGS, program, project, run};

const WHOLE: usize = 56 << 10;
const SHORT: usize = 4 << 10;
const NO_JOINING: Settings = Settings { cache_bytes: 0, matching_frames: 1, keep_originals: false };

fn shapes() -> PathBuf {
    program("stacks", "gcc", &["-g", "-pthread"])
}

fn module(path: &Path) -> Arc<Module> {
    let file = Binary::open(path).map(Arc::new).map_err(|error| error.to_string());
    let id = file.as_ref().map_or(BinaryId::of_description(&path.to_string_lossy()), |file| file.id.clone());
    Arc::new(Module { id, path: path.into(), file })
}

/// Gives each sample an event, and so a tree, of its own.
fn each_apart(index: usize, tid: u64) -> (usize, u64) {
    (index, tid)
}

/// A recording of one process, made by perf.
struct Recording {
    scratch: Scratch,
    event: Event,
    maps: Vec<(Mmap, Arc<Module>)>,
    samples: Vec<Vec<u8>>,
}

impl Recording {
    fn of(call_graph: &str, command: &[impl AsRef<OsStr>]) -> Self {
        let scratch = Scratch::new();
        run(scratch
            .perf(&format!("-F 1999 --user-callchains --call-graph {call_graph} -o perf.data"))
            .args(command));
        let bytes = std::fs::read(scratch.path("perf.data")).unwrap();
        let header = FileHeader::parse(bytes.len() as u64, |range| {
            Ok(bytes[range.start as usize..range.end as usize].to_vec())
        })
        .unwrap();
        let event = header.description.events.list()[0].clone();
        let (mut maps, mut samples) = (Vec::new(), Vec::new());
        let mut rest = &bytes[header.data.start as usize..header.data.end as usize];
        while let Some(header) = Header::parse(rest) {
            let record = rest.split_off(..header.size).unwrap();
            if header.kind == PERF_RECORD_SAMPLE {
                samples.push(record.to_vec());
            } else if let Some(Record::Mmap { mmap, .. }) = Record::parse(header, record) {
                maps.extend(mmap.executable.then(|| (mmap.clone(), module(&mmap.file.path))));
            }
        }
        samples.sort_by_cached_key(|record| Sample::parse(record, &event).unwrap().time);
        Self { scratch, event, maps, samples }
    }

    fn whole(command: &[impl AsRef<OsStr>]) -> Self {
        Self::of(&format!("dwarf,{WHOLE}"), command)
    }

    fn shape(name: &str, milliseconds: u32) -> Self {
        Self::whole(&[shapes().to_str().unwrap(), name, &milliseconds.to_string()])
    }

    fn locate(&self, RuntimeAddress(address): RuntimeAddress) -> Option<Place> {
        let (map, module) = self.maps.iter().find(|(map, _)| address.wrapping_sub(map.start) < map.length)?;
        Some(Place { module: module.clone(), offset: FileOffset((address - map.start + map.offset) as u32) })
    }

    /// The trees of copies cut to `bytes`. `label` turns a sample's index and tid into its event and thread.
    fn replay(
        &self,
        bytes: usize,
        settings: Settings,
        label: impl Fn(usize, u64) -> (usize, u64),
    ) -> (Vec<CallTree>, Statistics) {
        let mut stacks = Stacks::new(settings);
        for (index, record) in self.samples.iter().enumerate() {
            let sample = Sample::parse(record, &self.event).unwrap();
            let bytes = &sample.stack[..sample.stack.len().min(bytes)];
            let registers: Vec<_> = sample.registers.iter().copied().map(u64::from_le_bytes).collect();
            let stack =
                Stack::Copy(StackCopy { mask: self.event.register_mask, registers: &registers, bytes });
            let ((event, thread), weight) =
                (label(index, sample.tid.0.into()), Weight::of_sample(1.0, false));
            stacks.add(
                stack::Sample { event, thread, weight, ip: sample.ip, stack },
                std::iter::empty(),
                true,
                &mut |address| self.locate(address),
            );
        }
        stacks.take()
    }

    fn unjoined(&self) -> (Vec<CallTree>, Statistics) {
        self.replay(WHOLE, NO_JOINING, each_apart)
    }

    fn folded(&self, trees: &[CallTree]) -> String {
        let mut sum = CallTree::default();
        trees.iter().for_each(|tree| sum.add(tree, 1.0));
        let folded = Folded::new(&sum, |id, offsets| {
            let (_, module) = self.maps.iter().find(|(_, module)| module.id == *id).unwrap();
            let mut debug =
                module.file.clone().ok().and_then(|file| DebugInfo::open(file, &Search::default()).ok());
            name_frames(module, debug.as_mut(), &Search::default(), offsets)
        });
        folded.text(&self.maps[0].1.id, 1.0)
    }

    /// Joins short copies, and compares each stack with that of the whole copy.
    fn judge(&self, name: &str, bytes: usize, settings: Settings) -> Verdict {
        let (truths, whole) = self.unjoined();
        assert!(whole.total > 200 && whole.complete * 100 >= whole.total * 99, "{whole:?}");
        let (trees, statistics) = self.replay(bytes, settings.clone(), each_apart);
        let mut sum = CallTree::default();
        trees.iter().for_each(|tree| sum.add(tree, 1.0));
        let together = self.replay(bytes, settings, |_, tid| (0, tid));
        assert!(together == (vec![sum], statistics.clone()), "stacks that share their callers got others");
        let binary = self.maps[0].1.file.as_ref().unwrap();
        let symbols = Symbols::read(binary, &Search::default());
        let function = |offset| Some(symbols.containing(binary.elf.link_address(offset)?)?.start);
        let (mut extended, mut wrong) = (0, 0);
        for (tree, truth) in trees.iter().zip(&truths) {
            tree.for_each_stack(|stack, _| {
                truth.for_each_stack(|truth, _| {
                    let mut pairs = stack.iter().rev().zip(truth.iter().rev());
                    let right = pairs.all(|(frame, truth)| match (frame.mark, frame.place, truth.place) {
                        (Mark::JoinedFunction, Some(ours), Some(true_one)) => {
                            ours.0 == true_one.0 && function(ours.1) == function(true_one.1)
                        }
                        _ => frame.place == truth.place,
                    });
                    extended += u32::from(stack[0].mark != Mark::Seen);
                    wrong += u32::from(!right || stack.len() > truth.len());
                });
            });
        }
        let percent = |part: u64| 100.0 * part as f64 / statistics.total as f64;
        let verdict = Verdict {
            complete: percent(statistics.complete),
            wrong: 100.0 * f64::from(wrong) / f64::from(extended.max(1)),
        };
        let alone = percent(self.replay(bytes, NO_JOINING, each_apart).1.complete);
        println!(
            "{name}, {bytes} bytes: {} samples, {alone:.1}% complete alone, {verdict:.2?}",
            statistics.total
        );
        verdict
    }
}

#[derive(Debug)]
struct Verdict {
    /// The percentage of all stacks that reach the thread's entry.
    complete: f64,
    /// Stacks with any wrong frame or call site, as a percentage of those that joining made longer.
    wrong: f64,
}

fn calls(folded: &str) -> BTreeSet<(&str, &str)> {
    let stacks = folded.lines().map(|line| line.rsplit_once(' ').unwrap().0);
    stacks.flat_map(|stack| stack.split(';').zip(stack.split(';').skip(1))).collect()
}

#[test]
fn short_copies_of_sqlite_are_completed_without_false_calls() {
    let input = project("tests/programs/sqlite/train.sql");
    let recording = Recording::whole(&[program("sqlite", CLANG, CLANG_FLAGS), input]);
    for bytes in [SHORT, SHORT / 2] {
        let verdict = recording.judge("sqlite", bytes, Settings::default());
        assert!(verdict.complete >= 95.0 && verdict.wrong < 1.0, "{verdict:?}");
    }
}

#[test]
fn short_copies_of_deep_recursion_are_completed_without_false_calls() {
    for shape in ["mutual", "phases", "tree", "threads"] {
        let verdict = Recording::shape(shape, 600).judge(shape, SHORT, Settings::default());
        assert!(verdict.complete >= 95.0 && verdict.wrong < 1.0, "{shape}: {verdict:?}");
    }
}

#[test]
fn callers_with_equal_frames_are_not_taken_for_each_other() {
    let verdict = Recording::shape("twins", 500).judge("twins", SHORT, Settings::default());
    assert!(verdict.wrong < 1.0, "{verdict:?}");
}

#[test]
fn a_frame_larger_than_the_copy_gets_no_invented_caller() {
    let recording = Recording::shape("large", 300);
    assert_eq!(recording.judge("large", SHORT, Settings::default()).wrong, 0.0);
    let folded = recording.folded(&recording.replay(SHORT, Settings::default(), each_apart).0);
    assert!(folded.lines().any(|line| line.starts_with("huge;work")), "{folded}");
}

#[test]
fn prologues_tail_calls_signals_and_the_vdso_invent_no_call() {
    for binary in [
        shapes(),
        program("stacks", CLANG, &["-g", "-pthread", "-fuse-ld=lld", "-fno-asynchronous-unwind-tables"]),
    ] {
        let recording = Recording::whole(&[binary.to_str().unwrap(), "edges", "500"]);
        let (trees, statistics) = recording.unjoined();
        let folded = recording.folded(&trees);
        // A function that made a tail call has left no frame, so its caller stands above `tiny`.
        let allowed = BTreeMap::from([
            ("tiny", &["calls_jumps", "aligns"][..]),
            ("jumps", &["calls_jumps"]),
            ("calls_jumps", &["edges"]),
            ("asks_time", &["edges"]),
            ("aligns", &["edges"]),
            ("edges", &["repeat"]),
            ("work", &["handles"]),
            ("handles", &["on_signal"]),
        ]);
        for (caller, callee) in calls(&folded) {
            assert!(
                allowed.get(callee).is_none_or(|callers| callers.contains(&caller)),
                "{caller} calls {callee}:\n{folded}"
            );
            assert!(
                callee != "[vdso]" || caller.contains("clock") || caller == "[vdso]",
                "{caller} calls the vDSO"
            );
        }
        let whole =
            |end: &str| folded.lines().any(|line| line.contains(";main;repeat;edges;") && line.contains(end));
        assert!(whole(";[vdso] ") && whole(";on_signal;handles;work") && whole(";calls_jumps"), "{folded}");
        assert!(statistics.complete * 100 > statistics.total * 98, "{statistics:?}");
    }
}

#[test]
fn whole_copies_unwind_as_in_perf() {
    let recording = Recording::shape("twins", 200);
    let script = recording.scratch.shell("perf script -F ip --no-inline --max-stack 1000 -i perf.data");
    let theirs = script.trim().split("\n\n").map(|stack| {
        stack.split_whitespace().map_while(|word| u32::from_str_radix(word, 16).ok()).collect::<Vec<_>>()
    });
    let (mut compared, mut equal, mut deepest) = (0, 0, 0);
    // perf cannot unwind out of the vDSO.
    for (tree, theirs) in recording.unjoined().0.iter().zip(theirs).filter(|(_, theirs)| theirs.len() > 1) {
        compared += 1;
        tree.for_each_stack(|stack, _| {
            let ours: Vec<_> = stack.iter().rev().filter_map(|frame| Some(frame.place?.1.0)).collect();
            equal += usize::from(ours == theirs);
            deepest = deepest.max(ours.len());
        });
    }
    assert!(compared * 10 >= recording.samples.len() * 9, "{compared} of {}", recording.samples.len());
    assert!(equal * 100 >= compared * 98 && deepest > 127, "{equal} of {compared}");
}

#[test]
fn nothing_is_joined_across_incarnations_of_a_thread() {
    let recording = Recording::shape("mutual", 200);
    assert!(recording.replay(SHORT, Settings::default(), each_apart).1.joined > 100);
    assert_eq!(
        recording.replay(SHORT, Settings::default(), |index, _| (index, index as u64)).1.joined_frames,
        0
    );
}

#[test]
fn complete_chains_are_left_alone() {
    let recording = Recording::shape("twins", 200);
    let keeping = Settings { keep_originals: true, ..Settings::default() };
    assert!(recording.replay(WHOLE, keeping, each_apart) == recording.unjoined());
}

#[test]
fn a_small_cache_loses_no_sample_and_invents_no_call() {
    let recording = Recording::shape("mutual", 300);
    let small = Settings { cache_bytes: 512 << 10, ..Settings::default() };
    assert_eq!(recording.judge("mutual in 512 KiB", SHORT, small.clone()).wrong, 0.0);
    let (trees, statistics) = recording.replay(SHORT, small, each_apart);
    assert!(
        statistics.joined > 0
            && trees.iter().all(|tree| tree.entries() > 0)
            && trees.len() == recording.samples.len()
    );
}

#[test]
fn damaged_copies_give_short_stacks_and_no_panic() {
    let mut recording = Recording::shape("edges", 200);
    let mut state = 1u64;
    for record in &mut recording.samples {
        // Registers and the top of the stack trade words, which makes rubbish that looks like addresses.
        let words = &mut record.as_chunks_mut::<8>().0[9..120];
        for _ in 0..6 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            // The word between the two is the size of the copy.
            let [a, b] = [state >> 33, state >> 48].map(|bits| bits as usize % words.len());
            if ![a, b].iter().any(|&index| u64::from_le_bytes(words[index]) == WHOLE as u64) {
                words.swap(a, b);
            }
        }
    }
    recording.samples.retain(|record| Sample::parse(record, &recording.event).is_some());
    let (trees, statistics) = recording.replay(SHORT, Settings::default(), each_apart);
    assert!(statistics.total > 100 && statistics.complete < statistics.total, "{statistics:?}");
    assert!(trees.iter().all(|tree| (1..100).contains(&tree.entries())));
}

const AARCH64: &str = "
    .globl _start
_start: .cfi_startproc;  .cfi_undefined x30
    bl outer
    .cfi_endproc
outer: .cfi_startproc
    hint 25;  .cfi_negate_ra_state
    sub sp, sp, 64;  .cfi_def_cfa_offset 64
    stp x29, x30, [sp, 48];  .cfi_offset x29, -16;  .cfi_offset x30, -8
    bl leaf
    .cfi_endproc
leaf: .cfi_startproc
    ret
    .cfi_endproc
";

#[test]
fn aarch64_copies_unwind_through_signed_addresses_and_join() {
    let scratch = Scratch::new();
    scratch.write("a.s", AARCH64.as_bytes());
    scratch.shell(&format!("{CLANG} --target=aarch64-linux-gnu -nostdlib -static -fuse-ld=lld a.s"));
    let module = module(&scratch.path("a.out"));
    let (base, start) = (0x5500_0000_0000, module.file.as_ref().unwrap().elf.text().next().unwrap().offset);
    let mut registers = [0; 33];
    registers[29..].copy_from_slice(&[0x9000, base + start + 20, 0x8000, base + start + 20]);
    let signed_return = (base + start + 4) | 0x2a << 48;
    let bytes = [0, 0, 0, 0, 0, 0, 0x9000, signed_return].map(u64::to_le_bytes).concat();

    let mut stacks = Stacks::new(Settings::default());
    for (event, bytes) in [&bytes[..16], &bytes].into_iter().enumerate() {
        let stack = Stack::Copy(StackCopy { mask: (1 << 33) - 1, registers: &registers, bytes });
        let (weight, ip) = (Weight::of_sample(1.0, false), RuntimeAddress(registers[32]));
        let mut locate = |address: RuntimeAddress| {
            Some(Place {
                module: module.clone(),
                offset: FileOffset(address.0.checked_sub(base)?.try_into().ok()?),
            })
        };
        stacks.add(
            stack::Sample { event, thread: 1, weight, ip, stack },
            std::iter::empty(),
            true,
            &mut locate,
        );
    }
    let (trees, statistics) = stacks.take();
    assert_eq!((statistics.complete, statistics.joined), (2, 1));
    for (tree, mark) in trees.iter().zip([Mark::Joined, Mark::Seen]) {
        tree.for_each_stack(|stack, _| {
            let found: Vec<_> =
                stack.iter().map(|frame| (u64::from(frame.place.unwrap().1.0) - start, frame.mark)).collect();
            assert_eq!(found, [(3, mark), (19, Mark::Seen), (20, Mark::Seen)]);
        });
    }
}

/// Converts a recording, and returns the folded stacks of the binary `name` and the statistics.
fn convert(Recording { scratch, .. }: &Recording, name: &str, options: &str) -> (String, Statistics) {
    scratch.expect(0, &format!("--format folded {options} --input perf.data"), &[]);
    let folded = std::fs::read_to_string(scratch.out(&format!("{name}.folded"))).unwrap();
    (folded, serde_json::from_value(scratch.summary()["stacks"].clone()).unwrap())
}

fn samples_in(folded: &str, test: impl Fn(&str) -> bool) -> u64 {
    let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
    lines.filter(|(stack, _)| test(stack)).map(|(_, count)| count.parse::<u64>().unwrap()).sum()
}

#[test]
fn the_program_joins_by_default_and_its_options_change_that() {
    let recording = Recording::of("dwarf,4096", &[shapes().to_str().unwrap(), "mutual", "500"]);
    let (folded, joined) = convert(&recording, "stacks", "");
    let rooted = samples_in(&folded, |stack| stack.starts_with("_start;") && stack.contains(";main;"));
    assert!(rooted * 100 >= joined.total * 95 && joined.joined * 2 > joined.total, "{rooted} of {joined:?}");

    let (unjoined, off) = convert(&recording, "stacks", "--join-cache 0");
    assert_eq!((off.total, off.joined_frames), (joined.total, 0));
    assert!(convert(&recording, "stacks", "--join-frames 64").1.joined_frames == 0);

    let mut depths = folded
        .lines()
        .map(|line| Vec::from_iter(line.split([';', ' ']).filter(|name| ["even", "odd"].contains(name))));
    assert!(depths.all(|names| names.windows(2).all(|pair| pair[0] != pair[1])), "the two must alternate");

    let (both, _) = convert(&recording, "stacks", "--keep-unjoined");
    let (originals, others): (Vec<_>, Vec<_>) =
        both.lines().partition(|line| line.starts_with("[unjoined];"));
    assert_eq!(others, Vec::from_iter(folded.lines()));
    assert_eq!(samples_in(&originals.join("\n"), |_| true), joined.joined + joined.partly_joined);
    assert!(
        originals
            .iter()
            .all(|line| unjoined.contains(line["[unjoined];".len()..].rsplit_once(' ').unwrap().0))
    );
}

#[test]
fn frame_pointer_chains_are_taken_as_they_come() {
    let binary = program("stacks", "gcc", &["-g", "-pthread", "-O0"]);
    let recording = Recording::of("fp", &[binary.to_str().unwrap(), "tree", "300"]);
    let (folded, statistics) = convert(&recording, "stacks", "");
    let rooted = samples_in(&folded, |stack| stack.contains(";main;repeat;tree;split;split;"));
    assert!(rooted * 10 > statistics.total * 9 && statistics.joined_frames == 0, "{statistics:?}\n{folded}");
}

#[test]
fn folded_stacks_have_inline_frames_and_demangled_names() {
    let scratch = Scratch::new();
    let source = "namespace geo { struct Shape { static inline __attribute__((always_inline)) void edge(volatile long &n) { while (n < 200000000) n = n + 1; }
        template <class T> __attribute__((noinline)) static T area(T) { volatile long n = 0; edge(n); return n; } }; }
        int main() { return geo::Shape::area(1) < 0; }";
    scratch.write("app.cc", source.as_bytes());
    scratch.shell(&format!("{CLANG} -O2 -g app.cc -o app"));
    let recording = Recording::of("dwarf,4096", &[scratch.path("app")]);
    let (folded, statistics) = convert(&recording, "app", "");
    let named = samples_in(&folded, |stack| stack.ends_with(";main;geo::Shape::area<int>;geo::Shape::edge"));
    assert!(named * 10 > statistics.total * 9, "{folded}");
}
