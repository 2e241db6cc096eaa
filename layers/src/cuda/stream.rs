//! Gets library calls onto CubeCL's device thread, where the CUDA context and streams live.

use std::cell::OnceCell;
use std::sync::Arc;

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use cubecl::cuda::CudaRuntime;
use cubecl::device_handle::DeviceHandle;
use cubecl::server::{BufferBinding, Server as _, ServerError, ServerStorage};
use cubecl_environment::{backtrace::BackTrace, bytes::Bytes, stream::StreamId};
use cubecl_runtime::runtime::Runtime;
use cubecl_server::stream::{ExecuteScope, WriteScoped};
use cudarc::{cublaslt, cudnn, driver};

use super::{Engine, Failure};
use crate::{memory::ledger, raw::Raw, tap};

type Server = <CudaRuntime as Runtime>::Server;

// Each device has a thread of its own. The handles last as long as it does, and so the process.
thread_local! {
    static CUDNN: OnceCell<Result<cudnn::sys::cudnnHandle_t, Failure>> = const { OnceCell::new() };
    static CUBLAS: OnceCell<Result<cublaslt::sys::cublasLtHandle_t, Failure>> =
        const { OnceCell::new() };
}

/// Exists only on a device's thread, with its CUDA context current.
pub(super) struct Context {
    pub stream: driver::sys::CUstream,
}

impl Context {
    /// cuDNN's handle, set to this stream.
    pub fn cudnn(&self) -> Result<cudnn::sys::cudnnHandle_t, Failure> {
        let create = || cudnn::result::create_handle().map_err(|error| error.to_string());
        let handle = CUDNN.with(|handle| handle.get_or_init(create).clone())?;
        // SAFETY: the handle and the stream belong to this thread's device.
        let set = unsafe { cudnn::result::set_stream(handle, self.stream.cast()) };
        set.map(|()| handle).map_err(|error| error.to_string())
    }

    pub fn cublas(&self) -> Result<cublaslt::sys::cublasLtHandle_t, Failure> {
        let create = || cublaslt::result::create_handle().map_err(|error| error.to_string());
        CUBLAS.with(|handle| handle.get_or_init(create).clone())
    }
}

fn server_of(device: &CubeDevice) -> DeviceHandle<Server> {
    DeviceHandle::new(device.client().service_id().device)
}

/// Runs `task` on the device's thread, and waits for it.
pub(super) fn on_device<R: Send>(
    device: &CubeDevice,
    task: impl FnOnce(&Context) -> Result<R, Failure> + Send,
) -> Result<R, Failure> {
    let id = StreamId::current();
    let done = server_of(device).submit_blocking(|server| {
        // Any command makes the device's context current.
        server.flush(id).map_err(|error| error.to_string())?;
        let stream =
            driver::result::stream::create(driver::result::stream::StreamKind::NonBlocking);
        let stream = stream.map_err(|error| error.to_string())?;
        let result = task(&Context { stream });
        // SAFETY: the stream was created above, and its context is gone.
        let _ = unsafe { driver::result::stream::destroy(stream) };
        result
    });
    done.map_err(|error| format!("{error:?}"))?
}

/// Has the device's thread run `task` on this thread's stream, after the launches so far.
pub(super) fn queue(device: &CubeDevice, task: impl FnOnce(&Context) + Send + 'static) {
    let id = StreamId::current();
    server_of(device).submit(move |server| {
        if let Some(stream) = server.write_streams().try_stream_mut(&id) {
            task(&Context { stream: stream.sys });
        }
    });
}

/// The bytes of the card that no process has taken, and all of them.
pub(crate) fn free_and_total(device: &CubeDevice) -> Option<(u64, u64)> {
    let ask = |_: &Context| driver::result::mem_get_info().map_err(|error| error.to_string());
    let (free, total) = on_device(device, ask).ok()?;
    Some((free as u64, total as u64))
}

/// Host memory that the card can copy from directly.
pub(crate) fn pinned(device: &CubeDevice, length: usize) -> Option<Bytes> {
    let id = StreamId::current();
    let reserved = server_of(device).submit_blocking(move |server| server.staging(&[length], id));
    reserved.ok()?.ok()?.pop()
}

/// Whether cuDNN, once found, also works with this driver and card.
pub(crate) fn cudnn_starts(device: &CubeDevice) -> Result<(), Failure> {
    on_device(device, |context| context.cudnn().map(drop))
}

/// Queues `engine` behind the work submitted so far. Its operands are `reads`, then `writes`. A
/// failure is reported when something reads what depends on `writes`, as for CubeCL's kernels.
pub(super) fn launch(engine: Arc<dyn Engine>, name: &'static str, reads: &[&Raw], writes: &[&Raw]) {
    let scratch = engine.workspace();
    let scratch = (scratch > 0).then(|| writes[0].empty(&[scratch.div_ceil(4)], DType::U32));
    reads.iter().for_each(|tensor| tensor.announce(false));
    writes.iter().for_each(|tensor| tensor.announce(true));
    scratch.iter().for_each(|tensor| tap::operand(tensor, true));
    tap::launching(name, false);
    if cubecl::dry_run::launch_mode().is_skipped() {
        ledger::launch(engine.workspace() as u64);
        return;
    }
    let bind = |tensor: &Raw| tensor.gpu().handle.clone().binding();
    let device = &writes[0].gpu().device;
    let reads: Vec<_> = reads.iter().copied().map(bind).collect();
    let writes: Vec<_> = writes.iter().copied().map(bind).collect();
    let (scratch, id) = (scratch.as_ref().map(bind), StreamId::current());
    server_of(device).submit(move |server| {
        // Before the scope opens, in which `writes` count as failed until the call succeeds.
        let mut address = |binding: &BufferBinding| {
            let resource = server.get_resource(binding.clone(), id);
            resource.map(|resource| resource.resource().ptr)
        };
        let operands: Result<Vec<_>, _> = reads.iter().chain(&writes).map(&mut address).collect();
        let workspace = scratch.as_ref().map_or(Ok(0), address);
        let _ = ExecuteScope::over(server, id, writes).execute(|server| {
            let (operands, workspace) = (operands?, workspace?);
            let stream = server.write_streams().try_stream_mut(&id);
            let queued = stream
                .ok_or("no CUDA stream".to_owned())
                .and_then(|stream| {
                    // SAFETY: the engine was chosen for these tensors, whose bindings are held here.
                    unsafe { engine.run(&Context { stream: stream.sys }, &operands, workspace) }
                });
            queued.map_err(|reason| ServerError::Generic {
                reason,
                backtrace: BackTrace::capture(),
            })
        });
    });
}
