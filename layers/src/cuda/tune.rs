//! Chooses among the engines that the libraries offer, by timing the best few once.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use burn::backend::DeviceId;

use super::stream::{Context, on_device};
use super::{Candidate, Engine, Failure, choices, stopwatch::Stopwatch};
use crate::raw::Raw;

/// Engines timed of each family.
const TIMED: usize = 5;
/// The workspace that any engine may take. Large operands allow half their own size.
const WORKSPACE: usize = 16 << 20;

type Engines = HashMap<(DeviceId, bool, String), Option<Arc<dyn Engine>>>;
static ENGINES: LazyLock<Mutex<Engines>> = LazyLock::new(Mutex::default);

static REFUSALS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Each problem so far that an installed library turned down, with its reason. The portable
/// kernels took those on, more slowly.
pub fn refusals() -> Vec<String> {
    crate::lock(&REFUSALS).clone()
}

/// How a library's engine is chosen for a new problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tuning {
    /// The fastest, if it was remembered or so many bytes suffice to time the best few.
    Timed(u64),
    /// The one that the library ranks first, so that its workspace is the same in every process.
    Ranked,
}

thread_local!(static TUNING: Cell<Tuning> = const { Cell::new(Tuning::Timed(u64::MAX)) });

impl Tuning {
    pub(crate) fn during<R>(self, work: impl FnOnce() -> R) -> R {
        crate::with_local(&TUNING, self, work)
    }

    /// Finds the engines that this has chosen, and takes no memory.
    pub(crate) fn settled(self) -> Self {
        match self {
            Self::Timed(_) => Self::Timed(0),
            Self::Ranked => self,
        }
    }
}

/// The engine for the problem named `key`. `offer` gives families of candidates, each best first,
/// for a limit on the workspace, which is `extra` bytes above the usual.
pub(super) fn engine(
    key: &str,
    operands: &[&Raw],
    extra: usize,
    offer: impl for<'a> FnOnce(&'a Context, usize) -> Vec<Result<Vec<Candidate<'a>>, Failure>> + Send,
) -> Option<Arc<dyn Engine>> {
    let (device, client) = (&operands[0].gpu().device, operands[0].client());
    let mut engines = crate::lock(&ENGINES);
    let (tuning, id) = (TUNING.get(), client.service_id().device);
    let entry = engines.entry((id, tuning == Tuning::Ranked, key.to_owned()));
    let choose = || {
        let sizes = operands.iter().map(|t| t.count() * t.dtype().size());
        let sizes: Vec<_> = sizes.collect();
        let limit = extra + WORKSPACE.max(sizes.iter().sum::<usize>() / 2);
        let card = &client.properties().identity.name;
        let padded: usize = sizes
            .iter()
            .chain([&limit])
            .map(|size| size.next_multiple_of(256))
            .sum();
        let timing = matches!(tuning, Tuning::Timed(allowance) if padded as u64 <= allowance);
        let chosen = on_device(device, |context| {
            let mut refusal = None;
            let families = offer(context, limit).into_iter();
            let families =
                families.map(|family| family.inspect_err(|why| refusal = Some(why.clone())));
            let families: Vec<_> = families.map(Result::unwrap_or_default).collect();
            let remembered = choices::recall(card, key)
                .filter(|_| tuning != Tuning::Ranked)
                .and_then(|[family, rank]| families.get(family)?.get(rank)?().ok());
            if remembered.is_some() {
                return Ok((remembered, 0));
            }
            let mut shortlist = shortlist(&families, limit, if timing { TIMED } else { 1 });
            if shortlist.is_empty() && !families.is_empty() {
                let first = || families.iter().flatten().find_map(|build| build().err());
                return Err(refusal
                    .or_else(first)
                    .unwrap_or("no engine within the workspace".into()));
            }
            let mut borrowed = 0;
            if timing && shortlist.len() > 1 {
                let workspace = shortlist.iter().map(|(_, engine)| engine.workspace()).max();
                // Without memory to time them in, the libraries' own order stands.
                if let Ok(stopwatch) = Stopwatch::new(context, &sizes, workspace.unwrap_or(0)) {
                    borrowed = stopwatch.bytes();
                    shortlist.sort_by_cached_key(|(_, engine)| stopwatch.time(engine.as_ref()));
                    choices::remember(card, key, shortlist[0].0);
                }
            }
            let best = shortlist.into_iter().next();
            Ok((best.map(|(_, engine)| engine), borrowed))
        });
        let note = |why: Failure| crate::lock(&REFUSALS).push(format!("{why}, for {key}"));
        let (engine, borrowed) = chosen.map_err(note).ok()?;
        crate::memory::note_transient(device, borrowed as u64);
        engine
    };
    entry.or_insert_with(choose).clone()
}

/// The first `count` engines of each family that can be set up and keep to the limit.
fn shortlist(
    families: &[Vec<Candidate>],
    limit: usize,
    count: usize,
) -> Vec<([usize; 2], Arc<dyn Engine>)> {
    let lists = families.iter().enumerate().map(|(family, candidates)| {
        let engines = candidates.iter().enumerate();
        let engines =
            engines.filter_map(move |(rank, build)| Some(([family, rank], build().ok()?)));
        let modest = engines.filter(move |(_, engine)| engine.workspace() <= limit);
        modest.take(count)
    });
    lists.flatten().collect()
}
