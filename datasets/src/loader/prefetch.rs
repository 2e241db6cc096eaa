//! Makes batches ahead of their use, and hands them over in order.
//!
//! A few *lanes* take turns: of `n` lanes, lane `k` makes batches `k`, `k + n`, and so on. A lane
//! is a thread that queues its batch's samples on a shared pool, waits for them, and holds the
//! batch until it is taken. So memory is bounded at a batch per lane, and while the slowest
//! sample of one batch is finished, the other cores are already on the next. Under a
//! [`MemoryLimit`], a lane waits until its batch is near enough to the next one to be taken.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, MemoryLimit};

const MIN_LANES: usize = 3;

/// The threads that load samples.
pub(crate) struct Workers {
    pool: ThreadPool,
    stopped: AtomicBool,
    /// The batches below this index may be made.
    window_end: Mutex<usize>,
    window_moved: Condvar,
}

impl Workers {
    fn extend_window(&self, end: usize) {
        let mut current = self
            .window_end
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        *current = end.max(*current);
        self.window_moved.notify_all();
    }

    fn wait_for_window(&self, batch: usize) {
        let end = self
            .window_end
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        drop(self.window_moved.wait_while(end, |end| batch >= *end));
    }

    /// Calls `load` in parallel on each sample, with its place in the batch. The error is that of
    /// the first sample to have one, and a panic counts as an error.
    pub(crate) fn load<P: Send, T: Send>(
        &self,
        samples: &[usize],
        places: impl Iterator<Item = P>,
        load: impl Fn(usize, P) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        let load = &load;
        let mut results: Vec<_> = samples.iter().map(|_| None).collect();
        // Tasks from outside the pool run first in, first out, so earlier batches finish first.
        // A parallel iterator would let a thread that waits for one batch start on a later one.
        self.pool.in_place_scope(|scope| {
            for ((&sample, place), result) in samples.iter().zip(places).zip(&mut results) {
                scope.spawn(move |_| {
                    if !self.stopped.load(Ordering::Relaxed) {
                        *result = Some(catch_panic(sample, || load(sample, place)));
                    }
                });
            }
        });
        results
            .into_iter()
            .map(|result| result.unwrap_or_else(|| Err(Error::worker("stopped"))))
            .collect()
    }
}

fn catch_panic<T>(sample: usize, load: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(load)).unwrap_or_else(|panic| {
        let message = (panic.downcast_ref::<&str>().copied())
            .or(panic.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("no message");
        Err(Error::worker(format!(
            "panic on sample {sample}: {message}"
        )))
    })
}

struct Lane<B> {
    receiver: Receiver<Result<B, Error>>,
    thread: JoinHandle<()>,
}

/// Yields one result for each batch. Dropping it stops the work.
pub(crate) struct Prefetch<B> {
    remaining: Range<usize>,
    lanes: Vec<Lane<B>>,
    workers: Arc<Workers>,
    limit: MemoryLimit,
}

impl<B: Send + 'static> Prefetch<B> {
    /// Starts to `make` each of `batches` from its sample indices. Zero `threads` means all cores.
    pub(crate) fn start(
        batches: Vec<Vec<usize>>,
        threads: usize,
        limit: &MemoryLimit,
        make: impl Fn(&Workers, &[usize]) -> Result<B, Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("loader-{index}"))
            .build()
            .map_err(Error::worker)?;
        // Small batches need more lanes, to keep two samples queued for each thread.
        let batch_size = batches.first().map_or(1, Vec::len);
        let lanes = (2 * pool.current_num_threads()).div_ceil(batch_size);
        let lanes = lanes.max(MIN_LANES).min(batches.len());

        let mut prefetch = Self {
            remaining: 0..batches.len(),
            lanes: Vec::new(),
            workers: Arc::new(Workers {
                pool,
                stopped: AtomicBool::new(false),
                window_end: Mutex::new(limit.grant_prefetch_depth(lanes)),
                window_moved: Condvar::new(),
            }),
            limit: limit.clone(),
        };
        let job = Arc::new((batches, make));
        for lane in 0..lanes {
            let (sender, receiver) = sync_channel(0);
            let (job, workers) = (job.clone(), prefetch.workers.clone());
            let run = move || {
                let (batches, make) = &*job;
                for (batch, samples) in batches.iter().enumerate().skip(lane).step_by(lanes) {
                    workers.wait_for_window(batch);
                    let is_stopped = workers.stopped.load(Ordering::Relaxed);
                    if is_stopped || sender.send(make(&workers, samples)).is_err() {
                        return;
                    }
                }
            };
            let thread = thread::Builder::new().name(format!("loader-lane-{lane}"));
            let thread = thread.spawn(run).map_err(Error::worker)?;
            prefetch.lanes.push(Lane { receiver, thread });
        }
        Ok(prefetch)
    }
}

/// The batches of a loader that `started`, or else its error as the only item.
pub(crate) fn batches_or_error<B>(
    started: Result<Prefetch<B>, Error>,
) -> impl Iterator<Item = Result<B, Error>> {
    let (batches, failure) = match started {
        Ok(batches) => (Some(batches), None),
        Err(error) => (None, Some(Err(error))),
    };
    batches.into_iter().flatten().chain(failure)
}

impl<B> Iterator for Prefetch<B> {
    type Item = Result<B, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = self.remaining.next()?;
        let lane = &self.lanes[batch % self.lanes.len()];
        let lost = |_| Err(Error::worker(format!("panic on batch {batch}")));
        let result = lane.receiver.recv().unwrap_or_else(lost);
        let depth = self.limit.grant_prefetch_depth(self.lanes.len());
        self.workers.extend_window(batch + 1 + depth);
        Some(result)
    }
}

impl<B> Drop for Prefetch<B> {
    fn drop(&mut self) {
        self.workers.stopped.store(true, Ordering::Relaxed);
        self.workers.extend_window(usize::MAX);
        for Lane { receiver, thread } in self.lanes.drain(..) {
            drop(receiver);
            // A lane's panic has been reported by `next`, or concerns a batch that nobody wants.
            let _ = thread.join();
        }
    }
}
