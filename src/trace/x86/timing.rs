//! Estimates how long the CPU takes over a trace, after the thread has been let go.
//!
//! Traces start where time is spent, so code that waits for memory starts ten times its share of them.
//! Dividing each trace's weight by its duration cancels that. The model is a generic out-of-order core:
//! instructions enter at a fixed rate, wait for their inputs, and are held up by cache misses and
//! mispredicted branches. Its cache and its predictor learn from one trace to the next.
//!
//! The constants were fitted to exact counts of gzip, sort, Python, GCC, SQLite, Lua and a C++ program.

/// Times are in eighths of a cycle, which is how long an instruction takes to enter.
const CYCLE: u32 = 8;
const CACHE_HIT: u32 = 5 * CYCLE;
const STORE_FORWARDING: u32 = 2 * CYCLE;
const MISPREDICTION: u32 = 15 * CYCLE;
const TAKEN_BRANCH: u32 = 3;
/// The wait for a line that recent traces have not touched: when its neighbour was just used, when they
/// have touched its page, and when they have not.
const PREFETCHED_MISS: u32 = 12 * CYCLE;
const NEAR_MISS: u32 = 40 * CYCLE;
const FAR_MISS: u32 = 250 * CYCLE;
/// However well misses overlap, lines come no faster than this.
const LINE_TRANSFER: u32 = 20 * CYCLE;
/// The instructions that can be in flight.
const WINDOW: usize = 400;

/// The cache holds 1 MiB of lines, and knows 16 MiB of pages.
const CACHE_LINES: usize = 1 << 14;
const CACHE_PAGES: usize = 1 << 12;
const PREDICTOR_SLOTS: usize = 1 << 14;
/// How many earlier branches each of the predictor's tables looks at.
const HISTORIES: [u32; 3] = [0, 8, 32];
const RECENT_SLOTS: usize = 1024;
const COLD_SLOTS: usize = 256;

/// What the model needs to know about an instruction.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    /// The registers that its address and its result depend on, and those that it writes. Zero is none.
    pub address_inputs: [u8; 2],
    pub inputs: [u8; 3],
    pub outputs: [u8; 3],
    pub latency: u8,
    pub loads: bool,
    pub stores: bool,
    /// Whether it is a conditional or an indirect branch.
    pub predicted: bool,
}

#[derive(Clone, Copy, Default)]
struct Prediction {
    tag: u16,
    target: u16,
    confidence: u8,
}

fn mix(value: u64) -> u64 {
    let product = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// What lasts from one trace to the next.
pub(super) struct Core {
    lines: Box<[u32]>,
    pages: Box<[u32]>,
    predictions: Box<[Prediction]>,
}

/// One trace on its way through a [`Core`].
pub(super) struct Pipeline<'a> {
    core: &'a mut Core,
    /// When the next instruction enters, and when all so far have finished.
    front: u32,
    finished: u32,
    ready: [u32; 256],
    /// When each of the last instructions left the window.
    retired: [u32; 512],
    count: usize,
    /// When the cache lines and the stored words of this trace are there.
    lines: [(u32, u32); RECENT_SLOTS],
    words: [(u32, u32); RECENT_SLOTS],
    /// The pages that this trace was the first to touch.
    cold_pages: [u32; COLD_SLOTS],
    history: u64,
    /// When the last instruction's result was ready.
    last_done: u32,
}

impl Core {
    pub fn new() -> Self {
        Self {
            lines: vec![0; CACHE_LINES].into(),
            pages: vec![0; CACHE_PAGES].into(),
            predictions: vec![Prediction::default(); PREDICTOR_SLOTS].into(),
        }
    }

    pub fn begin(&mut self) -> Pipeline<'_> {
        let (lines, words) = ([(0, 0); RECENT_SLOTS], [(0, 0); RECENT_SLOTS]);
        let (ready, retired) = ([0; 256], [0; 512]);
        Pipeline {
            core: self,
            front: 0,
            finished: 0,
            ready,
            retired,
            count: 0,
            lines,
            words,
            cold_pages: [0; COLD_SLOTS],
            history: 0,
            last_done: 0,
        }
    }
}

/// Enters `key` in a direct-mapped table, and says whether it was there.
fn touch(table: &mut [u32], key: u32) -> bool {
    let slot = mix(key.into()) as usize & (table.len() - 1);
    std::mem::replace(&mut table[slot], key) == key
}

impl Pipeline<'_> {
    /// Runs an instruction, which accessed `address` if it accesses memory.
    #[inline(always)]
    pub fn issue(&mut self, shape: &Shape, address: u64) {
        self.front = (self.front + 1).max(self.retired[self.count.wrapping_sub(WINDOW) % 512]);
        let latest = |inputs: &[u8]| {
            inputs.iter().fold(self.front, |time, &input| time.max(self.ready[usize::from(input)]))
        };
        let (mut start, addressed) = (latest(&shape.inputs), latest(&shape.address_inputs));
        let word = (address >> 3) as u32;
        if shape.loads | shape.stores {
            let arrival = self.fetch_line((address >> 6) as u32, addressed);
            if shape.loads {
                let (stored, time) = self.words[word as usize % RECENT_SLOTS];
                start = start.max(addressed + CACHE_HIT).max(if stored == word {
                    time + STORE_FORWARDING
                } else {
                    arrival
                });
            }
        }
        let done = start + u32::from(shape.latency) * CYCLE;
        if shape.stores {
            self.words[word as usize % RECENT_SLOTS] = (word, done);
        }
        shape.outputs.iter().for_each(|&output| self.ready[usize::from(output)] = done);
        self.ready[0] = 0;
        (self.finished, self.last_done) = (self.finished.max(done), done);
        self.retired[self.count % 512] = self.finished;
        self.count += 1;
    }

    /// When a cache line that is asked for at time `asked` is there.
    #[inline(always)]
    fn fetch_line(&mut self, line: u32, asked: u32) -> u32 {
        let slot = |line: u32| line as usize % RECENT_SLOTS;
        if self.lines[slot(line)].0 != line {
            let streams = [line.wrapping_sub(1), line.wrapping_add(1)]
                .iter()
                .any(|&next| self.lines[slot(next)].0 == next);
            let page = line >> 6;
            let cold_page = &mut self.cold_pages[page as usize % COLD_SLOTS];
            if !touch(&mut self.core.pages, page) {
                *cold_page = page;
            }
            let latency = match touch(&mut self.core.lines, line) {
                true => 0,
                false if streams => PREFETCHED_MISS,
                false if *cold_page == page => FAR_MISS,
                false => NEAR_MISS,
            };
            self.front += if latency > 0 { LINE_TRANSFER } else { 0 };
            self.lines[slot(line)] = (line, asked + latency);
        }
        self.lines[slot(line)].1
    }

    /// Says where the last instruction, at `from`, went on to.
    #[inline(always)]
    pub fn go_on(&mut self, shape: &Shape, from: u64, to: u64, taken: bool) {
        self.front += u32::from(taken) * TAKEN_BRANCH;
        if shape.predicted {
            let target = mix(to) as u16;
            if !self.predict(from, target) {
                self.front = self.front.max(self.last_done) + MISPREDICTION;
            }
            self.history = self.history << 2 | u64::from(target & 2) | u64::from(taken);
        }
    }

    /// Whether the branch at `from` was expected to go to `target`. The longest history that is known decides.
    fn predict(&mut self, from: u64, target: u16) -> bool {
        let keys = HISTORIES.map(|length| {
            mix(mix(from + u64::from(length)) ^ self.history.unbounded_shl(64 - 2 * length).rotate_left(32))
        });
        let slots = keys.map(|key| (key as usize % PREDICTOR_SLOTS, (key >> 48) as u16));
        let table = &mut self.core.predictions;
        let known = slots.iter().rposition(|&(slot, tag)| table[slot].tag == tag);
        let right = known.is_some_and(|level| {
            let entry = &mut table[slots[level].0];
            let right = entry.target == target;
            match (right, entry.confidence) {
                (true, confidence) => entry.confidence = (confidence + 1).min(3),
                (false, 0) => entry.target = target,
                (false, _) => entry.confidence -= 1,
            }
            right
        });
        if let Some(&(slot, tag)) = slots.get(known.map_or(0, |level| level + 1)).filter(|_| !right) {
            table[slot] = Prediction { tag, target, confidence: 0 };
        }
        right || known.is_none()
    }

    pub fn cycles(&self) -> u32 {
        self.finished.max(self.front) / CYCLE
    }
}
