//! Small numbers for the modules that stacks pass through, and their unwind tables under a budget.

use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::tables::Tables;
use super::tree::{Frame, Mark};
use crate::address::FileOffset;
use crate::binary::identity::BinaryId;
use crate::binary::{Module, Place};

/// Unwind tables of all binaries together. The one in use is kept even if it alone is larger.
const TABLE_BYTES: usize = 256 << 20;

/// A [`Place`] that is cheap to copy and keeps no file open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlaceId {
    /// The module's number. Zero is none.
    pub module: u32,
    /// Where in its file.
    pub offset: FileOffset,
}

impl PlaceId {
    /// Code in no known module.
    pub const UNKNOWN: Self = Self { module: 0, offset: FileOffset::OUTSIDE };

    /// The place as one number.
    pub fn to_bits(self) -> u64 {
        u64::from(self.module) << 32 | u64::from(self.offset.0)
    }

    /// Undoes [`Self::to_bits`].
    pub fn from_bits(bits: u64) -> Self {
        Self { module: (bits >> 32) as u32, offset: FileOffset(bits as u32) }
    }
}

struct Entry {
    id: BinaryId,
    /// Also reserves the address by which the module is looked up.
    module: Weak<Module>,
    tables: Option<Tables>,
    last_used: u64,
}

/// Holds an entry for each module that is alive, or was at the last [`Self::drop_dead`].
#[derive(Default)]
pub struct Binaries {
    numbers: HashMap<usize, u32>,
    entries: HashMap<u32, Entry>,
    last_number: u32,
    clock: u64,
}

impl Binaries {
    /// Numbers the place's module if it is new.
    pub fn code(&mut self, place: Option<Place>) -> PlaceId {
        let Some(place) = place else { return PlaceId::UNKNOWN };
        let module = *self.numbers.entry(Arc::as_ptr(&place.module).addr()).or_insert_with(|| {
            self.last_number = self.last_number.wrapping_add(1).max(1);
            let (id, module) = (place.module.id.clone(), Arc::downgrade(&place.module));
            self.entries.insert(self.last_number, Entry { id, module, tables: None, last_used: 0 });
            self.last_number
        });
        PlaceId { module, offset: place.offset }
    }

    /// The identity of the module numbered `module`.
    pub fn id(&self, module: u32) -> Option<&BinaryId> {
        self.entries.get(&module).map(|entry| &entry.id)
    }

    /// The frame of a call tree for `code`.
    pub fn frame(&self, code: PlaceId, mark: Mark) -> Frame<'_> {
        Frame { place: self.id(code.module).map(|id| (id, code.offset)), mark }
    }

    /// The tables of the module that holds `code`, read at first use. `None` if it has no file.
    pub fn tables(&mut self, code: PlaceId) -> Option<&mut Tables> {
        self.clock += 1;
        let entry = self.entries.get_mut(&code.module)?;
        entry.last_used = self.clock;
        if entry.tables.is_none() {
            let tables = Tables::read(entry.module.upgrade()?.file.as_ref().ok()?);
            self.make_room(tables.bytes());
            self.entries.get_mut(&code.module)?.tables = Some(tables);
        }
        self.entries.get_mut(&code.module)?.tables.as_mut()
    }

    /// Forgets the modules that nothing else refers to.
    pub fn drop_dead(&mut self) {
        self.entries.retain(|_, entry| entry.module.strong_count() > 0);
        self.numbers.retain(|_, number| self.entries.contains_key(number));
    }

    fn make_room(&mut self, mut bytes: usize) {
        let mut loaded: Vec<_> = self.entries.values_mut().filter(|entry| entry.tables.is_some()).collect();
        loaded.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.last_used));
        for entry in loaded {
            bytes += entry.tables.as_ref().map_or(0, Tables::bytes);
            if bytes > TABLE_BYTES {
                entry.tables = None;
            }
        }
    }
}
