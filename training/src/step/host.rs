//! The host memory of a run: its limits, what the step needs of it, and what is left for loaders.

use burn::module::Module;
use burn::tensor::Device;
use smolder_datasets::MemoryLimit;
use smolder_layers::backend::ParameterSizes;
use smolder_layers::memory::{self, HostMemory};

use super::{Plan, Step, StepConfig};
use crate::tasks::Task;
use crate::{Budget, Error};

/// The resident size of the program itself, which is outside the budget.
const PROGRAM_BYTES: u64 = 35 << 20;
/// `malloc` may keep freed blocks of up to the budget divided by this, beyond the budget. Returning
/// all of them would slow a large model's step by a quarter.
const FRAGMENTATION_TOLERANCE_DIVISOR: u64 = 10;
/// What `malloc` may hold of the small blocks that have been freed.
const MIN_FRAGMENTATION_BYTES: u64 = 32 << 20;
/// What it may hold for one thread: glibc's largest trim threshold.
const MAX_THREAD_FRAGMENTATION_BYTES: u64 = 64 << 20;

/// In bytes. They include the model's own weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostLimits {
    /// The most that the process can allocate.
    pub capacity: u64,
    /// This rank's part of what is available.
    default_budget: u64,
    /// The resident size beyond which `malloc` must return freed blocks, until it has been told to.
    max_resident: Option<u64>,
}

impl HostLimits {
    pub fn query(config: &StepConfig, weights: ParameterSizes) -> Self {
        let unlimited = HostMemory {
            default_budget: u64::MAX / 2,
            capacity: u64::MAX / 2,
        };
        let host = HostMemory::query().unwrap_or(unlimited);
        let rank_count = config.ranks.local_count() as u64;
        Self {
            capacity: host.capacity + weights.initialized,
            default_budget: host.default_budget / rank_count + weights.initialized,
            max_resident: None,
        }
    }

    /// Returns whether lazy weights can be initialized. If not, no plan fits either.
    pub fn can_initialize(self, config: &StepConfig, weights: ParameterSizes) -> bool {
        let total = weights.initialized + weights.uninitialized;
        let on_device = total / 4 * config.precision.dtype().size() as u64;
        let fits = |bytes, budget: Option<Budget>| budget.is_none_or(|budget| bytes <= budget.0);
        // A weight exists twice while it is brought into its layer's layout.
        let fits_host = total + weights.largest_uninitialized <= self.capacity;
        weights.uninitialized == 0
            || (fits(on_device, config.memory) && fits(total, config.host_memory) && fits_host)
    }
}

impl<M: Module, T: Task<M>> Step<M, T> {
    pub(super) fn is_on_cpu(&self) -> bool {
        self.work.device == Device::flex()
    }

    /// Refuses a plan whose [`host`](Plan::host) exceeds the host's budget or its capacity.
    pub(super) fn check_host_memory(&self, plan: &Plan) -> Result<(), Error> {
        let (needed, capacity) = (Budget(plan.host), Budget(self.host.capacity));
        match self.work.config.host_memory {
            _ if needed > capacity => Err(Error::HostCapacity { needed, capacity }),
            Some(budget) if needed > budget => Err(Error::OverHostBudget { budget, needed }),
            _ => Ok(()),
        }
    }

    /// Gives the [loaders](StepConfig::loader_memory) the host memory that `plan` leaves, or before
    /// the first plan what the weights leave.
    pub(super) fn limit_loaders(&mut self, plan: Option<&Plan>) {
        let Some(limit) = self.work.config.loader_memory.clone() else {
            return;
        };
        let configured = match (self.is_on_cpu(), plan) {
            (true, Some(_)) => self.budget(),
            (true, None) => self.work.config.cpu_budget(),
            (false, _) => self.work.config.host_memory,
        };
        let budget = configured.map_or(self.host.default_budget, |budget| budget.0);
        let used = plan.map_or_else(|| self.work.state.master_bytes(), |plan| plan.host);
        let spare = budget.min(self.host.capacity).saturating_sub(used);
        // Until there is a plan, nothing is known that would justify the cost of `malloc`'s setting.
        let [likely, possible] =
            plan.map_or([0; 2], |plan| self.estimate_fragmentation(plan, &limit));
        let tolerance = budget / FRAGMENTATION_TOLERANCE_DIVISOR;
        self.host.max_resident =
            (spare < possible).then(|| budget.saturating_add(tolerance + PROGRAM_BYTES));
        let spare = if spare + tolerance < likely {
            self.release_freed_memory();
            spare
        } else {
            (spare.checked_sub(possible)).unwrap_or(spare.saturating_sub(likely) / 2)
        };
        // Cached samples are rounded up to pages, or have gaps between them.
        limit.set(usize::try_from(spare - spare / 16).unwrap_or(usize::MAX));
    }

    /// Makes `malloc` return freed blocks once the process has outgrown a budget that left little
    /// memory for them. Returning them costs page faults, so it does not start earlier.
    pub(super) fn check_resident_size(&mut self) {
        let is_exceeded =
            |max| memory::process_bytes(&Device::flex()).is_none_or(|peak| peak > max);
        if self.host.max_resident.is_some_and(is_exceeded) {
            self.release_freed_memory();
        }
    }

    fn release_freed_memory(&mut self) {
        self.host.max_resident = None;
        memory::release_freed_memory();
    }

    /// Returns the freed bytes that `malloc` keeps with its default settings: likely, and at most.
    fn estimate_fragmentation(&self, plan: &Plan, limit: &MemoryLimit) -> [u64; 2] {
        let transient = match self.is_on_cpu() {
            true => plan.activations + plan.workspace,
            false => plan.host,
        };
        let thread_count = std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let per_thread = MAX_THREAD_FRAGMENTATION_BYTES.min(limit.working_set() as u64);
        let fixed = MIN_FRAGMENTATION_BYTES + (thread_count + 1) * per_thread;
        [fixed, fixed + transient / 2]
    }
}
