//! Settings that keep glibc's `malloc` from holding memory that the program has freed. With another
//! C library they do nothing.

/// Makes `malloc` return freed blocks to the system at once, for the rest of the process, so that
/// the resident size follows the allocated size. Each allocation then costs page faults.
pub fn release_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        /// glibc's initial value, which it raises up to 32 MiB unless it is set.
        const THRESHOLD_BYTES: libc::c_int = 128 << 10;
        // SAFETY: these calls take no pointer, and lock the arenas that they change.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, THRESHOLD_BYTES);
            libc::mallopt(libc::M_TRIM_THRESHOLD, THRESHOLD_BYTES);
            libc::malloc_trim(0);
        }
    }
}

/// Under `ulimit -v`, makes all threads share one `malloc` arena. Each further arena would reserve
/// 64 MiB of the address space. Call it before any thread starts.
pub fn limit_malloc_arenas() {
    if super::host_limits::query_rlimit_headroom().is_some() {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: the call takes no pointer, and locks the arena that it changes.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
    }
}
