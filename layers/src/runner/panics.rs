//! Turns two kinds of panic into errors: one on a device's thread, and one in work that is only tried.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use burn::tensor::Device;
use burn_cubecl::CubeDevice;

use crate::{Error, device::gpu_of};

thread_local! {
    static LATEST: Cell<Option<String>> = const { Cell::new(None) };
    static IS_ATTEMPT: Cell<bool> = const { Cell::new(false) };
}

/// From now on each thread remembers its latest panic. The program's own hook still runs, except in
/// an [`attempt`].
pub(super) fn remember() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let message = panic.payload_as_str().unwrap_or("no message").to_owned();
            let _ = LATEST.try_with(|latest| latest.set(Some(message)));
            if !IS_ATTEMPT.get() {
                earlier(panic);
            }
        }));
    });
}

/// The result of `work`, or the message of its panic, which is not printed.
pub fn attempt<R>(work: impl FnOnce() -> R) -> Result<R, String> {
    remember();
    let caught = || catch_unwind(AssertUnwindSafe(work));
    let result = crate::with_local(&IS_ATTEMPT, cfg!(panic = "unwind"), caught);
    result.map_err(|_| LATEST.take().unwrap_or_else(|| "no message".into()))
}

/// Fails, once, if the device's thread has panicked over any of the work that is queued so far.
/// CubeCL only logs a panic in its compiler, and goes on without the kernel, whose results then hold
/// whatever was in their memory.
pub(super) fn check(gpu: &CubeDevice) -> Result<(), Error> {
    let latest = gpu.client().exclusive(|| LATEST.take());
    latest.map_err(Error::device)?.map_or(Ok(()), |message| {
        Err(Error::device(format!("CubeCL panicked: {message}")))
    })
}

/// Runs `work`, and returns an error if `device` has dropped a kernel that was queued so far, as
/// CubeCL does when its compiler panics. The outputs of such a kernel are uninitialized memory.
///
/// A training step makes this check itself. Code that calls a model directly needs this function.
pub fn catch_kernel_failure<R>(device: &Device, work: impl FnOnce() -> R) -> Result<R, Error> {
    let gpu = gpu_of(device).inspect(|_| remember());
    let result = work();
    gpu.as_ref().map_or(Ok(()), check).map(|()| result)
}
