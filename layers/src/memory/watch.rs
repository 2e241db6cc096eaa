//! Counts the host memory that one step takes, apart from what other threads do meanwhile.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Once};

use crate::tap;

/// Smaller allocations are the graph's bookkeeping more often than tensors.
pub(super) const LEAST: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Bystander,
    /// One of rayon's threads, on which stock operations allocate too.
    Worker,
    Watcher,
}

thread_local!(static ROLE: Cell<Role> = const { Cell::new(Role::Bystander) });

static COUNTING: AtomicBool = AtomicBool::new(false);
static LIVE: AtomicI64 = AtomicI64::new(0);
/// Since the last [`read`].
static PEAK: AtomicI64 = AtomicI64::new(0);
static ALLOCATED: AtomicU64 = AtomicU64::new(0);

/// Of the heap's allocations that are too large to be anything but tensors.
static TENSORS: AtomicU64 = AtomicU64::new(0);
static ON_HEAP: AtomicU64 = AtomicU64::new(0);

/// The most scratch memory that a kernel of the current dry run would allocate.
static SCRATCH_BYTES: AtomicU64 = AtomicU64::new(0);

/// In a dry run, records that the next [`kernel`] would allocate `estimate()` f32 values of scratch
/// memory.
pub(crate) fn record_scratch(estimate: impl FnOnce() -> usize) {
    if super::paper::is_in_use() {
        SCRATCH_BYTES.fetch_max((estimate() * size_of::<f32>()) as u64, Relaxed);
    }
}

/// Returns the maximum of [`record_scratch`] in the current dry run, in bytes.
pub(crate) fn max_scratch_bytes() -> u64 {
    SCRATCH_BYTES.load(Relaxed)
}

fn counts() -> bool {
    COUNTING.load(Relaxed) && ROLE.get() != Role::Bystander
}

pub(super) fn change_heap(gained: usize, lost: usize) {
    if gained >= LEAST && counts() {
        ON_HEAP.fetch_add(1, Relaxed);
        if gained >= 32 * LEAST {
            TENSORS.fetch_add(gained as u64, Relaxed);
        }
    }
    change(gained, lost);
}

/// How many of the allocations were real, and not on paper.
pub(crate) fn on_heap() -> u64 {
    ON_HEAP.load(Relaxed)
}

/// Whether more than a tenth of all that was allocated is real, and not on paper.
pub(crate) fn is_real() -> bool {
    TENSORS.load(Relaxed) > allocated() / 10
}

pub(super) fn change(gained: usize, lost: usize) {
    let [gained, lost] = [gained, lost].map(|bytes| if bytes < LEAST { 0 } else { bytes as i64 });
    if gained != lost && counts() {
        let live = LIVE.fetch_add(gained - lost, Relaxed) + gained - lost;
        PEAK.fetch_max(live, Relaxed);
        ALLOCATED.fetch_add(gained as u64, Relaxed);
    }
}

/// `peak` is since the reading before.
pub(crate) struct Reading {
    pub live: u64,
    pub peak: u64,
}

/// The bytes of all allocations, freed or not.
pub(crate) fn allocated() -> u64 {
    ALLOCATED.load(Relaxed)
}

pub(crate) fn read() -> Reading {
    let live = LIVE.load(Relaxed);
    Reading {
        live: live.max(0) as u64,
        peak: PEAK.swap(live, Relaxed).max(0) as u64,
    }
}

/// Turns counting on or off until the result is dropped.
fn set_counting(counting: bool) -> impl Drop {
    let before = COUNTING.swap(counting, Relaxed);
    scopeguard::guard(before, |before| COUNTING.store(before, Relaxed))
}

/// Counts what `work` holds, from `inputs` bytes that it is handed.
pub(crate) fn during<R>(inputs: u64, work: impl FnOnce() -> R) -> R {
    static TURN: Mutex<()> = Mutex::new(());
    static WORKERS: Once = Once::new();
    WORKERS.call_once(|| drop(rayon::broadcast(|_| ROLE.set(Role::Worker))));
    let _turn = crate::lock(&TURN);
    LIVE.store(inputs as i64, Relaxed);
    PEAK.store(inputs as i64, Relaxed);
    ALLOCATED.store(0, Relaxed);
    TENSORS.store(0, Relaxed);
    ON_HEAP.store(0, Relaxed);
    SCRATCH_BYTES.store(0, Relaxed);
    let _counting = set_counting(true);
    crate::with_local(&ROLE, Role::Watcher, work)
}

/// Runs a CPU kernel whose results are allocated already, unless this is a dry run. Its scratch
/// memory holds no tensor, and is not counted.
pub(crate) fn kernel(run: impl FnOnce()) {
    if !super::paper::is_in_use() {
        let _paused = (ROLE.get() == Role::Watcher).then(|| set_counting(false));
        tap::launching(std::any::type_name_of_val(&run), false);
        run();
        tap::launching("everything else", true);
    }
}
