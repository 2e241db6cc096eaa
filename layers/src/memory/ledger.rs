//! What a dry run learns about where its bytes and its time go.

use std::cell::RefCell;

use burn_cubecl::CubeDevice;

use super::lives::{Life, Lives, Recipe, Turn};
use super::watch;
use crate::raw::Raw;

/// A part of a training step. Blocks are numbered in the order of their calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Between blocks, after so many of them.
    After(usize),
    /// A block's first run.
    Forward(usize),
    /// Its second.
    Again(usize),
    /// The backward pass of a block that was kept.
    Back(usize),
    /// From the end of a second run to the start of the next one.
    Backward {
        /// The block that has just run again.
        block: usize,
        /// The bytes live at the start that keeping the block would not have added.
        outputs: u64,
    },
}

/// The figures of one [`Phase`]. Sizes are in bytes, and leave out weights and optimiser state.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The phase.
    pub phase: Phase,
    /// What was live at its start.
    pub start: u64,
    /// The most that was live.
    pub peak: u64,
    /// The part of `peak` that was parameters' gradients.
    pub gradients: u64,
    /// The part of `peak` that was a library's scratch memory.
    pub workspace: u64,
    /// An estimate of its time, as the bytes that the device could move meanwhile.
    pub work: u64,
}

/// The traffic that takes as long as starting a kernel.
const LAUNCH: u64 = 4 << 20;
/// Where only a kernel's result is known, it is taken to read two more of that size.
const PASSES: u64 = 3;

struct Ledger {
    /// With what was live on it before.
    gpu: Option<(CubeDevice, u64)>,
    spans: Vec<Span>,
    live: u64,
    gradients: u64,
    /// The operands of the kernel that is about to start, if it is one of Smolder's.
    operands: u64,
    /// On the CPU.
    allocated: u64,
    lives: Lives,
    /// The work and the workspace of the product that the current turn computes.
    product: Option<(u64, u64)>,
}

thread_local!(static LEDGER: RefCell<Option<Ledger>> = const { RefCell::new(None) });

fn with(note: impl FnOnce(&mut Ledger)) {
    LEDGER.with_borrow_mut(|ledger| ledger.as_mut().map(note));
}

impl Ledger {
    fn span(&mut self) -> &mut Span {
        self.spans.last_mut().expect("a ledger opens with a span")
    }

    fn observe(&mut self, workspace: u64) {
        let peak;
        (self.live, peak) = match &self.gpu {
            Some((gpu, before)) => {
                // The report waits behind the work that is queued.
                let live = super::usage(gpu).bytes_in_use.saturating_sub(*before);
                (live, live)
            }
            None => {
                let reading = watch::read();
                let before = std::mem::replace(&mut self.allocated, watch::allocated());
                self.span().work += PASSES * (self.allocated - before);
                (reading.live, reading.peak)
            }
        };
        let turn = self.lives.turn();
        turn.peak = turn.peak.max(peak);
        let (gradients, span) = (self.gradients, self.span());
        if peak > span.peak {
            (span.peak, span.gradients, span.workspace) = (peak, gradients, workspace);
        }
    }

    /// A GPU's memory is read at each launch, but the CPU's peak is known only afterwards.
    fn catch_up(&mut self) {
        if self.gpu.is_none() {
            self.observe(0);
        }
    }

    fn next_turn(&mut self) {
        self.catch_up();
        self.lives.turns.push(Turn::default());
        self.product = None;
    }

    fn open(&mut self, phase: Phase) {
        self.spans.push(Span {
            phase,
            start: self.live,
            peak: self.live,
            gradients: self.gradients,
            workspace: 0,
            work: 0,
        });
    }
}

/// The spans of `work`, and the lives of its results.
pub(crate) fn keep<R>(gpu: Option<&CubeDevice>, work: impl FnOnce() -> R) -> (R, Vec<Span>, Lives) {
    let mut ledger = Ledger {
        gpu: gpu.map(|gpu| (gpu.clone(), super::usage(gpu).bytes_in_use)),
        spans: Vec::new(),
        live: 0,
        gradients: 0,
        operands: 0,
        allocated: 0,
        lives: Lives {
            results: Vec::new(),
            turns: vec![Turn::default()],
        },
        product: None,
    };
    ledger.open(Phase::After(0));
    let (result, ledger) = crate::holding(&LEDGER, Some(ledger), work);
    let mut ledger = ledger.expect("nothing else takes the ledger");
    ledger.observe(0);
    (result, ledger.spans, ledger.lives)
}

pub(crate) fn is_kept() -> bool {
    LEDGER.with_borrow(Option::is_some)
}

impl Phase {
    /// Tells a dry run, if this is one, that the phase begins.
    pub fn begin(self) {
        with(|ledger| {
            ledger.observe(0);
            ledger.open(self);
        });
    }
}

/// A kernel starts, with all its operands and `workspace` bytes of scratch memory live.
pub(crate) fn launch(workspace: u64) {
    with(|ledger| {
        let before = ledger.live;
        ledger.observe(workspace);
        let traffic = match std::mem::take(&mut ledger.operands) {
            0 => PASSES * ledger.live.saturating_sub(before),
            known => known,
        };
        ledger.span().work += LAUNCH + traffic;
        if let Some((_, most)) = &mut ledger.product {
            *most = workspace.max(*most);
        }
    });
}

/// The next kernel reads or writes all of `tensor`.
pub(crate) fn operand(tensor: &Raw) {
    with(|ledger| ledger.operands += tensor.bytes());
}

/// So many products are added up into `result`.
pub(crate) fn products(count: usize, result: &Raw) {
    crate::tap::products(count);
    // Roughly what each kind of device multiplies while it moves a byte.
    let for_a_byte = match (result.is_gpu(), result.dtype().size()) {
        (true, 2) => 120,
        (true, _) => 15,
        (false, _) => 4,
    };
    with(|ledger| {
        let work = count as u64 / for_a_byte;
        ledger.span().work += work;
        ledger.product.get_or_insert_default().0 += work;
    });
}

/// From now on, parameters' gradients take `bytes`.
pub(crate) fn gradients(bytes: u64) {
    with(|ledger| {
        ledger.catch_up();
        ledger.gradients = bytes;
    });
}

/// An operation of the forward pass ends with `value`. It may offer a recipe: its inputs, and whether
/// it is always taken.
pub(crate) fn result(value: &Raw, offer: Option<(Vec<usize>, bool)>) {
    with(|ledger| {
        let (born, bytes) = (ledger.lives.turns.len() - 1, value.bytes());
        let recipe = offer.map(|(inputs, is_usual)| {
            let read = inputs
                .iter()
                .map(|&input| ledger.lives.results[input].bytes);
            let (products, workspace) = ledger.product.unzip();
            Recipe {
                // A product moves its operands while it multiplies.
                work: LAUNCH + (bytes + read.sum::<u64>()).max(products.unwrap_or(0)),
                inputs,
                is_usual,
                workspace,
            }
        });
        let block = match ledger.span().phase {
            Phase::Forward(block) => Some(block),
            _ => None,
        };
        ledger.lives.results.push(Life {
            bytes,
            born,
            last_read: born,
            block,
            recipe,
        });
        ledger.next_turn();
    });
}

/// The operation under way takes result number `result`.
pub(crate) fn read(result: usize) {
    with(|Ledger { lives, .. }| lives.results[result].last_read = lives.turns.len() - 1);
}

/// An operation's backward pass begins, or has let go of what it read back.
pub(crate) fn next_turn() {
    with(Ledger::next_turn);
}

/// It reads back result number `result`.
pub(crate) fn restore(result: usize) {
    with(|ledger| {
        if ledger.lives.turn().restores.is_empty() {
            ledger.observe(0);
            ledger.lives.turn().start = ledger.live;
        }
        ledger.lives.turn().restores.push(result);
    });
}
