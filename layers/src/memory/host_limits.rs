//! The host memory that this process can still allocate.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The host memory that this process can still allocate, in bytes, within the limits of its cgroup,
/// its address space (`ulimit -v`) and its data segment (`ulimit -d`).
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    /// Nine tenths of what is available without swapping: the default budget.
    pub default_budget: u64,
    /// All that is available, swap included. More would abort the process or get it killed.
    pub capacity: u64,
}

impl HostMemory {
    /// Returns the current values, or `None` if the platform does not report its memory.
    pub fn query() -> Option<Self> {
        let mut system = System::new().ok()?;
        system.refresh_memory();
        let limits = [query_cgroup_headroom(&mut system), query_rlimit_headroom()];
        let headroom = limits.into_iter().flatten().min().unwrap_or(u64::MAX);
        let available = system.available_memory();
        (available > 0).then(|| Self {
            default_budget: available.min(headroom) / 10 * 9,
            capacity: (available + system.free_swap()).min(headroom),
        })
    }
}

/// The root cgroup has a container's limit. The process's own has that of a Slurm job or a systemd
/// unit.
fn query_cgroup_headroom(system: &mut System) -> Option<u64> {
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        let (processes, details) = (
            ProcessesToUpdate::Some(&[pid]),
            ProcessRefreshKind::nothing(),
        );
        system.refresh_processes_specifics(processes, false, details);
        system.process(pid)?.cgroup_limits()
    });
    let groups = own.into_iter().chain(system.cgroup_limits());
    groups
        .filter(|group| group.total_memory < system.total_memory())
        // `free_memory` would count the page cache as used, though the kernel reclaims it.
        .map(|group| group.total_memory.saturating_sub(group.rss))
        .min()
}

/// Returns what `RLIMIT_AS` and `RLIMIT_DATA` leave, or `None` if neither is set.
pub(super) fn query_rlimit_headroom() -> Option<u64> {
    /// The stacks of a kernel thread, a loader thread and two prefetch threads, which count against
    /// both limits although they are hardly resident.
    const STACK_BYTES_PER_CORE: u64 = 8 << 20;
    /// For the allocations that no budget counts.
    const MARGIN_BYTES: u64 = 64 << 20;

    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    let compute_headroom = |(limit_name, usage_name)| {
        let limit = parse_field(&limits, limit_name)?;
        let core_count = std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let reserved = MARGIN_BYTES + core_count * STACK_BYTES_PER_CORE;
        Some(limit.saturating_sub(read_status_bytes(usage_name)? + reserved))
    };
    [
        ("Max address space", "VmSize:"),
        ("Max data size", "VmData:"),
    ]
    .into_iter()
    .filter_map(compute_headroom)
    .min()
}

/// Returns a size from Linux's `/proc/self/status`, which gives it in KiB.
pub(super) fn read_status_bytes(name: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(parse_field(&status, name)? * 1024)
}

/// Returns the number that follows `name` at the start of a line, or `None` for `unlimited`.
fn parse_field(table: &str, name: &str) -> Option<u64> {
    let values = table.lines().find_map(|line| line.strip_prefix(name))?;
    values.split_whitespace().next()?.parse().ok()
}
