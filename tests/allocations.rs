//! Once its addresses are known, a sample costs no allocation.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use afdo_live::address::{Branch, RuntimeAddress};
use afdo_live::ingest::Ingest;
use afdo_live::ingest::chunk::Input;
use afdo_live::perf::encode::Encoder;
use support::recorder::busy;
use support::stream::{Loaded, inputs, task};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises hold for it too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn known_branches_are_counted_without_allocating() {
    let (app, mut stream) = (Loaded::new(&busy(&[]), 0x10_0000), Encoder::default());
    let at = |offset| RuntimeAddress(app.at("hot_a").0 + offset % 50);
    stream.event(1, (0, 4), 1000, true).mmap(task(7, 1), &app.mmap);
    for n in 0..20_000 {
        let branches: Vec<_> = (n..n + 16).map(|n| Branch { from: at(n * 7), to: at(n) }).collect();
        stream.sample(task(7, 10 + n), at(n), 1000, |out| out.branches(&branches));
        if n % 500 == 499 {
            stream.round();
        }
    }
    let (mut inputs, mut ingest) = (inputs(&stream.0).into_iter(), Ingest::new(Default::default()));
    inputs.by_ref().take(3).for_each(|input| ingest.push(input, drop));
    let before = ALLOCATIONS.get();
    inputs.for_each(|input| ingest.push(input, drop));
    assert_eq!(ALLOCATIONS.get(), before);
    ingest.push(Input::End, drop);
    assert_eq!(ingest.take().news.binaries.values().next().unwrap().samples(), 20_000);
}
