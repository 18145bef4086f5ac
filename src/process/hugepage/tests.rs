//! The scenarios of quipper, the converter of ChromeOS and Android, and those that it gets wrong.
//!
//! A layout is written as touching pieces: `F` is the file at its true offset, `H` is moved text, `D` is the
//! file's data, and each has its length in hexadecimal.

use super::*;
use crate::address::LinkAddress;
use crate::perf::record::{FileDescription, Mmap};

const APP: &str = "/opt/app";
const MEMFD: &str = "/memfd:app.buildid_1f2e (deleted)";

/// What moved text is called. All but the last give offset 0.
const NAMES: [&str; 5] = [APP, "//anon", "/anon_hugepage", "/anon_hugepage (deleted)", MEMFD];

#[derive(Default)]
struct Process {
    space: AddressSpace,
    files: Vec<Rc<MappedFile>>,
    segments: Option<Vec<Segment>>,
    bytes_agree: Option<bool>,
    is_named: bool,
}

impl Evidence for Process {
    fn segments(&mut self, file: &Rc<MappedFile>) -> Option<Vec<Segment>> {
        self.segments.clone().filter(|_| file.description.path.as_os_str() == APP)
    }

    fn same_bytes(&mut self, _: &Origin, _: u64) -> Option<bool> {
        self.bytes_agree
    }

    fn executable(&mut self) -> Option<Rc<MappedFile>> {
        self.is_named.then(|| self.file(APP))
    }
}

/// A stretch of code: its start, length, name and offset.
type Extent = (u64, u64, String, u64);

fn app(start: u64, length: u64, offset: u64) -> Extent {
    (start, length, APP.into(), offset)
}

impl Process {
    fn file(&mut self, path: &str) -> Rc<MappedFile> {
        if !self.files.iter().any(|file| file.description.path.as_os_str() == path) {
            self.files
                .push(Rc::new(MappedFile::new(FileDescription { path: path.into(), ..Default::default() })));
        }
        self.files.iter().find(|file| file.description.path.as_os_str() == path).unwrap().clone()
    }

    fn map(&mut self, start: u64, length: u64, offset: u64, path: &str, executable: bool) -> &mut Self {
        let mmap = Mmap { start, length, offset, executable, ..Mmap::default() };
        let mapping = Mapping::new(&mmap, self.file(path), 0);
        self.space.insert(mapping);
        self
    }

    fn code(&mut self, start: u64, length: u64, offset: u64, path: &str) -> &mut Self {
        self.map(start, length, offset, path, true)
    }

    fn lay_out(&mut self, start: u64, pieces: &str, name: &str) -> &mut Self {
        let mut offset = 0;
        for piece in pieces.split(' ') {
            let length = u64::from_str_radix(&piece[1..], 16).unwrap();
            match &piece[..1] {
                "H" => self.code(start + offset, length, if name == MEMFD { offset } else { 0 }, name),
                kind => self.map(start + offset, length, offset, APP, kind == "F"),
            };
            offset += length;
        }
        self
    }

    /// Gives the file these segments: offset, address, size, and whether executable.
    fn with(&mut self, segments: &[(u64, u64, u64, bool)]) -> &mut Self {
        let segment = |&(offset, address, size, executable)| Segment {
            offset,
            address: LinkAddress(address),
            size,
            executable,
        };
        self.segments = Some(segments.iter().map(segment).collect());
        self
    }

    /// Runs code in each mapping, and gives the stretches of code that continue in address and offset.
    fn extents(&mut self) -> Vec<Extent> {
        let starts: Vec<_> =
            self.space.from(0).filter(|piece| piece.executable).map(|piece| piece.start).collect();
        for start in starts {
            let space = self.space.clone();
            if is_doubtful(&space, space.find(start).unwrap()) {
                deduce(&space, start, self).into_iter().for_each(|piece| self.space.insert(piece));
            }
        }
        let pieces: Vec<_> = self.space.from(0).filter(|piece| piece.executable).collect();
        let extent = |run: &[&Mapping]| {
            let name = run[0].origin.file.description.path.to_string_lossy().into();
            (run[0].start, run[run.len() - 1].end - run[0].start, name, run[0].offset())
        };
        pieces.chunk_by(|a, b| a.end == b.start && a.origin == b.origin).map(extent).collect()
    }

    fn claimed_bytes(&mut self) -> u64 {
        self.extents();
        self.space.from(0).filter(|piece| piece.deduced).map(|piece| piece.end - piece.start).sum()
    }
}

fn process() -> Process {
    Process::default()
}

#[test]
fn split_text_becomes_one_extent_under_every_name_with_or_without_the_file() {
    let scenarios = [
        (0x3_0040_0000, "H400000 F1000", 0x40_1000),
        (0x5_003f_f000, "F1000 H200000 F1000", 0x20_2000),
        (0x6_003f_f000, "F1000 H3f8000 H8000 F1000", 0x40_2000),
        (0x7_003f_f000, "F1000 H8000 H3f8000 F1000", 0x40_2000),
        (0x8_003f_f000, "F1000 Hf8000 H8000 H100000 F1000", 0x20_2000),
        (0x9_003f_f000, "F1000 H200000 H200000 F1000", 0x40_2000),
        (0xa_003f_f000, "F1000 H80000 H80000 H80000 H80000 H80000 H80000 H80000 H80000 F1000", 0x40_2000),
        (0x8_5d32_e000, "H6d2000 H6a00000 F200000 H200000 F600000 H200000 F4a000 F1000", 0x7d1_d000),
        (
            0xbcff_6000,
            "H200000 F300a000 H2b374000 H514000 H1d78000 F1200000 H200000 F2800000 H200000 F89f000 F1000",
            0x34ea_a000,
        ),
        (0x4001_8000, "F1e8000 H1c00000 F4000000", 0x5de_8000),
        (0x45e0_0000, "H1e00000 F4000000", 0x5e0_0000),
        (0x5603_3489_9000, "F967000 He00000 F3800000 H2600000 Fd3d000", 0x82a_4000),
    ];
    for ((start, pieces, length), name) in scenarios.into_iter().flat_map(|one| NAMES.map(|name| (one, name)))
    {
        for has_file in [false, true] {
            let mut process = process();
            process.code(0x1000, 0x1000, 0, "//anon").code(start - 0x5000, 0x5000, 0, "/lib/near.so");
            process.lay_out(start, pieces, name).code(0x7f00_0000_0000, 0x9000, 0, "/lib/far.so");
            if has_file {
                process.with(&[(0, 0, length - 0x10, true)]);
            }
            let others = [
                (0x1000, 0x1000, "//anon"),
                (start - 0x5000, 0x5000, "/lib/near.so"),
                (0x7f00_0000_0000, 0x9000, "/lib/far.so"),
            ];
            let mut expected = Vec::from(others.map(|(start, length, name)| (start, length, name.into(), 0)));
            expected.insert(2, app(start, length, 0));
            assert_eq!(process.extents(), expected, "{pieces} as {name}, file: {has_file}");
        }
    }
}

#[test]
fn a_lone_piece_is_left_as_it_is() {
    for name in NAMES {
        let mut lone = process();
        lone.code(0x1000, 0x1000, 0, "/lib/a.so").lay_out(0x1_0020_0000, "H200000", name).code(
            0x2_0000_0000,
            0x1000,
            0,
            "/lib/b.so",
        );
        assert_eq!((lone.claimed_bytes(), lone.extents().len()), (0, 3));
    }
    assert_eq!(
        process().lay_out(0x2_0020_1000, "F200000", APP).extents(),
        [app(0x2_0020_1000, 0x20_0000, 0)]
    );
}

#[test]
fn a_trailing_piece_needs_the_program_headers() {
    // quipper wants this, and has its test switched off. Only the headers say where the text ends.
    for name in NAMES {
        let extents = process()
            .lay_out(0x4_003f_f000, "F1000 H200000", name)
            .with(&[(0, 0, 0x20_0f00, true)])
            .extents();
        assert_eq!(extents, [app(0x4_003f_f000, 0x20_1000, 0)]);
    }
    assert_eq!(process().lay_out(0x4_003f_f000, "F1000 H200000", "//anon").claimed_bytes(), 0);
    assert_eq!(
        process()
            .lay_out(0x4_003f_f000, "F1000 H200000", "//anon")
            .with(&[(0, 0, 0xf00, true)])
            .claimed_bytes(),
        0
    );
}

#[test]
fn differently_named_pieces_are_claimed_only_where_the_headers_put_text() {
    let mut mixed = process();
    mixed.code(0x5_0000_0000, 0x100_0000, 0, "/anon_hugepage").code(0x5_0100_0000, 0x200_0000, 0, "//anon");
    mixed.code(0x5_0300_0000, 0x2000, 0x300_0000, APP);
    assert_eq!(mixed.extents().len(), 3);
    // quipper keeps all three apart, as it cannot know that the file's text lies there.
    assert_eq!(mixed.with(&[(0, 0, 0x300_2000, true)]).extents(), [app(0x5_0000_0000, 0x300_2000, 0)]);
}

#[test]
fn copies_that_state_their_offsets_join_the_file() {
    let mut copies = process();
    copies.code(0x20_0000, 0x420_0000, 0, "/tmp/app.buildid_ab.x1").code(
        0x440_0000,
        0x40_0000,
        0x420_0000,
        "/tmp/app.buildid_ab.y2",
    );
    assert_eq!(
        copies.code(0x480_0000, 0x2ec_e000, 0x460_0000, APP).extents(),
        [app(0x20_0000, 0x74c_e000, 0)]
    );

    let tagged = |second: (u64, u64), file_offset| {
        let tag = |(address, offset)| format!("[anon:.buildid_ab.address_{address:x}.offset_{offset:x}]");
        let mut tagged = process();
        tagged.code(0x5_0000_0000, 0x100_0000, 0, &tag((0x5_0000_0000, 0))).code(
            0x5_0100_0000,
            0x200_0000,
            0,
            &tag(second),
        );
        tagged.code(0x5_0300_0000, 0x2_0000, file_offset, APP).extents()
    };
    assert_eq!(tagged((0x5_0100_0000, 0x100_0000), 0x300_0000), [app(0x5_0000_0000, 0x302_0000, 0)]);
    assert_eq!(tagged((0x5_0000_0000, 0), 0x300_0000), [app(0x5_0000_0000, 0x302_0000, 0)]);
    assert_eq!(
        tagged((0x5_0100_0000, 0x200_0000), 0x400_0000)[1..],
        [app(0x5_0100_0000, 0x202_0000, 0x200_0000)]
    );
}

#[test]
fn pieces_with_unrelated_offsets_stay_apart() {
    let mut pieces = process();
    pieces.code(0x3e40_0000, 0x20_0000, 0, APP).code(0x3e60_0000, 0x20_0000, 0x90_0000, APP).code(
        0x3e80_0000,
        0x1000,
        0x5000,
        APP,
    );
    assert_eq!((pieces.claimed_bytes(), pieces.extents().len()), (0, 3));
}

#[test]
fn only_continuous_pieces_of_one_file_are_combined() {
    let count = |second: (u64, u64, &str, bool)| {
        let mut pair = process();
        pair.code(0x1000, 0x1000, 0x1000, APP)
            .map(second.0, 0x1000, second.1, second.2, second.3)
            .space
            .from(0)
            .count()
    };
    assert_eq!(count((0x2000, 0x2000, APP, true)), 1);
    let kept_apart = [
        (0x3000, 0x2000, APP, true),
        (0x2000, 0x3000, APP, true),
        (0x2000, 0x2000, APP, false),
        (0x2000, 0x2000, "/lib/other.so", true),
        (0x2000, 0x2000, "/dev/zero", true),
        (0x2000, 0x2000, "//anon", true),
    ];
    assert_eq!(kept_apart.map(count), [2; 6]);
    // quipper has data absorb the bss after it. No code runs there, so we do not keep it at all.
    assert_eq!(
        process()
            .map(0x1000, 0x1000, 0, APP, false)
            .map(0x2000, 0x1000, 0, "//anon", false)
            .space
            .from(0)
            .count(),
        1
    );
    assert_eq!(
        process()
            .code(0x1000, 0x1000, 0, "//anon")
            .code(0x2000, 0x1000, 0, "//anon")
            .code(0x3000, 0x1000, 0, APP)
            .space
            .from(0)
            .count(),
        3
    );
}

#[test]
fn text_may_begin_with_a_huge_piece_at_any_offset() {
    let mut aligned = process();
    aligned.with(&[(0, 0, 0x800, false), (0x20_0000, 0x20_0000, 0x70_0900, true)]);
    aligned.code(0x563f_7440_0000, 0x60_0000, 0, "//anon").code(0x563f_74a0_0000, 0x10_1000, 0x80_0000, APP);
    assert_eq!(aligned.extents(), [app(0x563f_7440_0000, 0x70_1000, 0x20_0000)]);
}

/// lld's default layout, in which the text shares file offset 0 with the data below it.
const LLD: [(u64, u64, u64, bool); 3] =
    [(0, 0, 0xe54, false), (0xe60, 0x1e60, 0x70_0c00, true), (0x70_1a60, 0x70_3a60, 0x200, false)];

#[test]
fn text_that_is_wholly_huge_is_found_by_its_data() {
    for has_file in [false, true] {
        let mut whole = process();
        whole.map(0x55b3_2f67_d000, 0x1000, 0, APP, false).code(0x55b3_2f67_e000, 0x70_2000, 0, "//anon");
        whole.map(0x55b3_2fd8_0000, 0x1000, 0x70_1000, APP, false);
        if has_file {
            whole.with(&LLD);
        }
        assert_eq!(whole.extents(), [app(0x55b3_2f67_e000, 0x70_2000, 0)]);
    }
    assert_eq!(
        process().lay_out(0x40_0000, "D1000 H701000 D1000", "//anon").extents(),
        [app(0x40_1000, 0x70_1000, 0x1000)]
    );
}

#[test]
fn text_with_no_neighbour_needs_its_binary_named_and_exactly_its_size() {
    let claimed = |is_named, length| {
        Process { is_named, ..process() }.with(&LLD).code(0x5500_1000, length, 0, "//anon").claimed_bytes()
    };
    assert_eq!(
        [claimed(true, 0x70_2000), claimed(false, 0x70_2000), claimed(true, 0x60_0000)],
        [0x70_2000, 0, 0]
    );
}

#[test]
fn a_remap_during_recording_inherits_the_text_under_it() {
    for (start, length, has_file) in
        [(0x20_0000, 0x40_0000, false), (0x20_0000, 0x40_0000, true), (0x1000, 0x70_2000, true)]
    {
        let mut remapped = process();
        if has_file {
            remapped.with(&LLD);
        }
        // It is writable first, and the kernel gives its address as the offset.
        remapped
            .code(0x1000, 0x70_2000, 0, APP)
            .map(start, length, start, "//anon", false)
            .code(start, length, start, "//anon");
        assert_eq!((remapped.extents(), remapped.claimed_bytes()), (vec![app(0x1000, 0x70_2000, 0)], length));
    }
}

#[test]
fn memory_that_merely_lies_beside_or_over_a_library_is_not_claimed() {
    for has_file in [false, true] {
        let claimed = |start, length| {
            let mut jit = process();
            if has_file {
                jit.with(&[(0, 0, 0x3000, false), (0x3000, 0x3000, 0x80_0000, true)]);
            }
            jit.code(0x1000_3000, 0x80_0000, 0x3000, APP).code(start, length, 0, "//anon").claimed_bytes()
        };
        let (before, after, recycled) =
            (claimed(0x1000_0000, 0x3000), claimed(0x1080_3000, 0x20_0000), claimed(0x1020_0000, 0x1_0000));
        assert_eq!([before, after, recycled, claimed(0xfe0_3000, 0x20_0000)], [0; 4]);
    }
}

#[test]
fn the_processs_bytes_overrule_the_shape() {
    let claimed = |bytes_agree, pieces| {
        let mut live = Process { bytes_agree: Some(bytes_agree), ..process() };
        live.lay_out(0x3f_f000, pieces, "//anon").with(&[(0, 0, 0x20_2000, true)]).claimed_bytes()
    };
    assert_eq!(claimed(false, "F1000 H200000 F1000"), 0);
    assert_eq!(claimed(true, "F1000 H3000 F1000"), 0x3000);
}

#[test]
fn read_only_data_may_be_moved_along_with_the_text() {
    let mut both = process();
    both.with(&[(0, 0x20_0000, 0x50_0000, false), (0x50_0000, 0x70_1000, 0x70_0000, true)]);
    both.code(0x20_0000, 0xc0_0000, 0, "//anon").code(0xe0_0000, 0x1000, 0xbf_f000, APP);
    let space = both.space.clone();
    assert_eq!(deduce(&space, 0x80_0000, &mut both)[0].origin.zero, 0x20_1000);
    assert!(deduce(&space, 0x30_0000, &mut both).is_empty());
}
