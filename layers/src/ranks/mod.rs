//! Several processes that train one model, each on its own device and its own samples.
//!
//! Whatever is marked *collective* must be called by all ranks, in the same order.

mod link;

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};

pub use link::Link;

/// Carries host memory between the ranks, as MPI does. Each exchange is collective, and one that
/// fails ends the job.
pub trait Transport: Send + Sync {
    /// This process's number, from zero.
    fn rank(&self) -> usize;

    /// For each rank, a number that it has in common with those on the same machine.
    fn machines(&self) -> &[usize];

    /// The message of each rank, in their order.
    fn gather(&self, message: &[u8]) -> Vec<Vec<u8>>;

    /// Replaces `values` by their sums over the ranks, which all get the same bits.
    fn sum(&self, values: &mut [f32]);

    /// Replaces `bytes` by those of rank `root`, which has as many.
    fn broadcast(&self, bytes: &mut [u8], root: usize);
}

/// This process's place among those that train together. By default it is alone, and then every
/// exchange returns at once.
#[derive(Clone, Default)]
pub struct Ranks(Option<Arc<dyn Transport>>);

impl Ranks {
    /// The ranks that `transport` connects.
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        Self(Some(transport))
    }

    /// This process's number, from zero.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |transport| transport.rank())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.machines().len()
    }

    /// This process's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        let (before, rest) = self.machines().split_at(self.rank());
        before.iter().filter(|&&other| other == rest[0]).count()
    }

    /// The number of ranks on this process's machine, itself included.
    pub fn local_count(&self) -> usize {
        let machines = self.machines();
        let own = machines[self.rank()];
        machines.iter().filter(|&&other| other == own).count()
    }

    /// Whether this is rank 0, which prints and saves.
    pub fn leads(&self) -> bool {
        self.rank() == 0
    }

    fn machines(&self) -> &[usize] {
        self.0
            .as_ref()
            .map_or(&[0], |transport| transport.machines())
    }

    /// The value of each rank, in their order. Collective.
    ///
    /// # Panics
    /// If a value does not survive JSON, as a float that is not finite.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Vec<T> {
        let Some(transport) = &self.0 else {
            return vec![value];
        };
        let message = serde_json::to_vec(&value).expect("the value can be JSON");
        let parse = |message: Vec<u8>| {
            serde_json::from_slice(&message).expect("all ranks are at the same exchange")
        };
        transport.gather(&message).into_iter().map(parse).collect()
    }

    /// Whether any rank says so. Collective.
    pub fn any(&self, says: bool) -> bool {
        self.gather(says).contains(&true)
    }

    /// The sum over the ranks, to the same bits on each. Collective.
    pub fn sum(&self, term: f64) -> f64 {
        let terms = self.gather(term.to_bits()).into_iter();
        terms.map(f64::from_bits).sum()
    }

    /// The first rank whose `value` is not that of rank 0, with its value and rank 0's. Collective.
    pub fn dissent(&self, value: String) -> Option<(usize, [String; 2])> {
        let mut values = self.gather(value);
        let rank = values.iter().position(|value| *value != values[0])?;
        Some((rank, [values.swap_remove(rank), values.swap_remove(0)]))
    }

    /// The `bytes` of rank `root`, whatever the others pass. Collective.
    pub fn broadcast(&self, mut bytes: Vec<u8>, root: usize) -> Vec<u8> {
        if let Some(transport) = &self.0 {
            let mut length = (bytes.len() as u64).to_le_bytes();
            transport.broadcast(&mut length, root);
            bytes.resize(u64::from_le_bytes(length) as usize, 0);
            transport.broadcast(&mut bytes, root);
        }
        bytes
    }

    /// Returns once all ranks have called it.
    pub fn meet(&self) {
        self.gather(());
    }
}

impl std::fmt::Debug for Ranks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.count())
    }
}
