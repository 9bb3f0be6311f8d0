//! The addresses of the mapped images, in a form that a signal handler can search: without a lock,
//! and never freed.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock, PoisonError};

const SLOTS_A_BLOCK: usize = 256;

/// Only its owner writes to it.
struct Slot {
    /// Odd while the slot holds a range. It never repeats, so a reader notices when the slot
    /// changes hands.
    generation: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
}

struct Block {
    slots: [Slot; SLOTS_A_BLOCK],
    next: OnceLock<Box<Block>>,
}

struct FreeList {
    free: Vec<&'static Slot>,
    /// Where the next block goes.
    end: &'static OnceLock<Box<Block>>,
}

static FIRST: OnceLock<Box<Block>> = OnceLock::new();
static FREE_LIST: Mutex<FreeList> = Mutex::new(FreeList {
    free: Vec::new(),
    end: &FIRST,
});

impl Slot {
    fn empty() -> Self {
        Self {
            generation: 0.into(),
            start: 0.into(),
            end: 0.into(),
        }
    }

    fn holds(&self, address: usize) -> bool {
        let generation = self.generation.load(SeqCst);
        generation % 2 == 1
            && (self.start.load(SeqCst)..self.end.load(SeqCst)).contains(&address)
            && self.generation.load(SeqCst) == generation
    }
}

impl FreeList {
    fn take(&mut self) -> &'static Slot {
        self.free.pop().unwrap_or_else(|| {
            let empty = || {
                Box::new(Block {
                    slots: std::array::from_fn(|_| Slot::empty()),
                    next: OnceLock::new(),
                })
            };
            let block = self.end.get_or_init(empty);
            self.end = &block.next;
            self.free.extend(&block.slots[1..]);
            &block.slots[0]
        })
    }
}

/// Lists a range until it is dropped.
pub struct Guarded(&'static Slot);

impl Guarded {
    pub fn new(range: Range<usize>) -> Self {
        let slot = FREE_LIST
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        slot.start.store(range.start, SeqCst);
        slot.end.store(range.end, SeqCst);
        slot.generation.fetch_add(1, SeqCst);
        Self(slot)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        self.0.generation.fetch_add(1, SeqCst);
        FREE_LIST
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .free
            .push(self.0);
    }
}

/// Async-signal-safe: `OnceLock::get` never blocks. It looks at every slot, as only a truncation
/// makes anyone ask.
pub fn contains(address: usize) -> bool {
    let blocks = std::iter::successors(FIRST.get(), |block| block.next.get());
    blocks
        .flat_map(|block| &block.slots)
        .any(|slot| slot.holds(address))
}
