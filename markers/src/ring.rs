//! Writes markers to the calling thread's ring.

use std::cell::Cell;
use std::ptr::{from_ref, null_mut};
use std::sync::atomic::{compiler_fence, AtomicPtr, AtomicU32, AtomicU64, Ordering::*};

use crate::layout::{self, Kind, Owner, RecordHeader, Ring, Shared, LONGEST_TEXT, RING_SIZE};
use crate::memory::{self, Memory};
use crate::turn::{BlockedSignals, LockedMaps};

/// Stands in for the shared flag until the first marker, and for good if there can be no memory.
static SWITCH: AtomicU64 = AtomicU64::new(1);
static FLAG: AtomicPtr<AtomicU64> = AtomicPtr::new(from_ref(&SWITCH).cast_mut());
static MEMORY: AtomicPtr<u8> = AtomicPtr::new(null_mut());
/// The process in which a thread has set out to get `MEMORY`. A fork must not wait for a thread of
/// its parent.
static INITIALIZING_PID: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
struct Writer {
    memory: Memory,
    ring: &'static Ring,
    bytes: *mut u8,
    pid: u64,
}

thread_local! {
    static WRITER: Cell<Option<Writer>> = const { Cell::new(None) };
    static REFUSALS: Cell<u32> = const { Cell::new(0) };
}

#[inline(always)]
pub fn is_on() -> bool {
    // SAFETY: it points to `SWITCH`, or into memory that is never unmapped.
    unsafe { &*FLAG.load(Acquire) }.load(Relaxed) != 0
}

#[inline(never)]
pub fn mark(kind: Kind, number: u64, first: &[u8], second: &[u8]) {
    let Some(writer) = WRITER
        .get()
        .filter(|writer| writer.pid == writer.memory.private().pid.load(Relaxed))
        .or_else(join)
    else {
        return;
    };
    let (ring, header) = (writer.ring, &writer.memory.shared().header);
    // A signal handler has interrupted another marker.
    if ring.is_busy.load(Relaxed) != 0 {
        header.dropped.fetch_add(1, Relaxed);
        return;
    }
    ring.is_busy.store(1, Relaxed);
    compiler_fence(SeqCst);
    let now = memory::now();
    if now > header.deadline.load(Relaxed)
        || (ring.head.load(Relaxed) > layout::UNSEEN_BYTES && header.is_seen.load(Relaxed) == 0)
    {
        header.is_on.store(0, Relaxed);
    }
    // The recorder is told how the markers that were dropped changed the nesting.
    let nesting = || layout::gap_number(ring.pops.load(Relaxed), ring.pushes.load(Relaxed));
    if ring.has_gap.load(Relaxed) != 0 && writer.put(now, Kind::Gap, nesting(), [&[], &[]]) {
        [&ring.has_gap, &ring.pops, &ring.pushes]
            .into_iter()
            .for_each(|field| field.store(0, Relaxed));
    }
    if ring.has_gap.load(Relaxed) != 0 || !writer.put(now, kind, number, [first, second]) {
        let add = |field: &AtomicU64, amount| {
            field.store(field.load(Relaxed).wrapping_add_signed(amount), Relaxed)
        };
        add(&ring.dropped, 1);
        ring.has_gap.store(1, Relaxed);
        match kind {
            Kind::Begin | Kind::RequestBegin | Kind::Enter => add(&ring.pushes, 1),
            Kind::End | Kind::RequestEnd | Kind::Exit if ring.pushes.load(Relaxed) > 0 => {
                add(&ring.pushes, -1)
            }
            Kind::End | Kind::RequestEnd | Kind::Exit => add(&ring.pops, 1),
            _ => {}
        }
    }
    ring.is_busy.store(0, Release);
}

impl Writer {
    /// Says whether there was room.
    #[inline]
    fn put(self, now: u64, kind: Kind, number: u64, texts: [&[u8]; 2]) -> bool {
        let [first, second] = texts.map(|text| text.len().min(LONGEST_TEXT));
        let record = RecordHeader {
            time: now,
            kind: kind as u16,
            first_length: first as u16,
            second_length: second as u16,
            number,
        };
        let (head, size) = (self.ring.head.load(Relaxed), record.record_size() as u64);
        if head
            .wrapping_add(size)
            .wrapping_sub(self.ring.tail.load(Acquire))
            > RING_SIZE
        {
            return false;
        }
        // SAFETY: only this thread writes here, and a record that runs over the ring's end fits in
        // the page after it.
        unsafe {
            let to = self.bytes.add((head % RING_SIZE) as usize);
            to.cast::<[u64; 3]>().write_unaligned(record.to_words());
            let to = to.add(RecordHeader::SIZE);
            for (text, offset, length) in [(texts[0], 0, first), (texts[1], first, second)] {
                if length > 0 {
                    to.add(offset)
                        .copy_from_nonoverlapping(text.as_ptr(), length);
                }
            }
        }
        self.ring.head.store(head.wrapping_add(size), Release);
        true
    }
}

fn find_or_create(give_up: u64) {
    let maps = LockedMaps::open(give_up);
    let Some(Memory(start)) = maps
        .as_ref()
        .and_then(|maps| Memory::find(&maps.0))
        .or_else(Memory::create)
    else {
        return SWITCH.store(0, Relaxed);
    };
    let _ = MEMORY.compare_exchange(null_mut(), start, AcqRel, Acquire);
    FLAG.store(
        from_ref(&Memory(MEMORY.load(Acquire)).shared().header.is_on).cast_mut(),
        Release,
    );
}

/// One thread seeks the memory, and the others wait. After a second they do it themselves: a spare
/// memory beats a hang.
fn shared_memory() -> Option<Memory> {
    let known = || {
        Some(MEMORY.load(Acquire))
            .filter(|start| !start.is_null())
            .map(Memory)
    };
    let is_settled = || known().is_some() || SWITCH.load(Relaxed) == 0;
    if !is_settled() {
        let _blocked = BlockedSignals::new();
        let (pid, give_up) = (std::process::id(), memory::now() + 1_000_000_000);
        if INITIALIZING_PID.swap(pid, Relaxed) == pid {
            while !is_settled() && memory::now() < give_up {
                memory::pause();
            }
        }
        if !is_settled() {
            find_or_create(give_up);
        }
    }
    known()
}

/// A thread's first marker.
#[cold]
fn join() -> Option<Writer> {
    let memory = shared_memory()?;
    let Shared { header, rings } = memory.shared();
    while header.is_seen.load(Acquire) == 0
        && memory::now() < header.deadline.load(Relaxed)
        && memory::expects_recorder()
    {
        memory::pause();
    }
    let claim = || {
        let pid = u64::from(std::process::id());
        let owner = Owner {
            pid: pid as i32,
            tid: memory::thread_id(),
        }
        .to_word();
        memory.private().pid.store(pid, Relaxed);
        let mut used = rings.iter().take(header.rings_used.load(Acquire) as usize);
        let take = |ring: &Ring| {
            ring.owner
                .compare_exchange(0, owner, AcqRel, Relaxed)
                .is_ok()
        };
        let index = used
            .position(|ring| ring.owner.load(Relaxed) == owner)
            .or_else(|| rings.iter().position(take))?;
        header.rings_used.fetch_max(index as u64 + 1, AcqRel);
        Some(Writer {
            memory,
            ring: &rings[index],
            bytes: memory.open_ring(index)?,
            pid,
        })
    };
    let writer = (REFUSALS.get() % 1024 == 0).then(claim).flatten();
    WRITER.set(writer);
    if writer.is_some() {
        // The distances between these are what a marker costs in this build.
        (0..9).for_each(|_| mark(Kind::Nothing, 0, b"trial", &[]));
    } else {
        REFUSALS.set(REFUSALS.get().wrapping_add(1));
        header.dropped.fetch_add(1, Relaxed);
    }
    writer
}
