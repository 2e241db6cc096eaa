//! NVIDIA's libraries, called on Burn's own tensors and in stream order.

mod attention;
mod backend_api;
mod branches;
mod choices;
mod conv;
mod fused;
mod gate;
pub(crate) mod headers;
mod landing;
pub(crate) mod libraries;
mod matmul;
pub(crate) mod nccl;
mod places;
mod precedence;
mod stopwatch;
mod stream;
pub(crate) mod tune;
mod waves;

use std::sync::Arc;

use burn::tensor::DType;
use burn_cubecl::CubeDevice;

use crate::conv::geometry::{Geometry, Pass};
use crate::device::Options;
use crate::memory::ledger;
use crate::raw::Raw;
use crate::window::Window;
pub(crate) use attention::attend;
pub(crate) use branches::branching;
pub(crate) use gate::Gate;
pub(crate) use landing::Landing;
use libraries::Card;
use stream::Context;
pub(crate) use stream::{cudnn_starts, free_and_total, pinned};

/// A library's error, in its own words.
type Failure = String;

/// A kernel of cuDNN or cuBLASLt, set up for one problem.
trait Engine: Send + Sync {
    /// The bytes of scratch memory that it needs.
    fn workspace(&self) -> usize;

    /// Queues the kernel on the context's stream.
    ///
    /// # Safety
    /// `operands` must point to device memory of the problem's sizes, and `workspace` to as much
    /// as [`workspace`](Self::workspace) asks for.
    unsafe fn run(
        &self,
        context: &Context,
        operands: &[u64],
        workspace: u64,
    ) -> Result<(), Failure>;
}

/// An engine that is not set up yet, since that loads its code.
type Candidate<'a> = Box<dyn Fn() -> Result<Arc<dyn Engine>, Failure> + 'a>;

/// One pass of a convolution. Its `Debug` form is the key in the cache on disk.
#[derive(Clone, Copy, Debug)]
struct Problem {
    pass: Pass,
    geometry: Geometry,
    /// The element type of the two factors.
    dtype: DType,
    /// The element type of the result: `dtype`, or f32, which only cuBLASLt supports.
    output_dtype: DType,
    accumulate: bool,
    /// The operands are then the input, the weight, the bias, any addend, and the result.
    biased: bool,
    tf32: bool,
}

impl Problem {
    /// In a profile.
    fn name(&self) -> &'static str {
        match (self.geometry.is_matmul(), self.pass) {
            (true, Pass::Forward) => "matrix product, forward",
            (true, Pass::Input) => "matrix product, input gradient",
            (true, Pass::Weight) => "matrix product, weight gradient",
            (false, Pass::Forward) => "convolution, forward",
            (false, Pass::Input) => "convolution, input gradient",
            (false, Pass::Weight) => "convolution, weight gradient",
        }
    }
}

/// Whether cuDNN convolves this GPU tensor's type on Hopper's matrix units.
pub(crate) fn has_wide_units(tensor: &Raw) -> bool {
    let device @ CubeDevice::Cuda(_) = &tensor.gpu().device else {
        return false;
    };
    let from = |card| libraries::cudnn_for(device, card).is_some();
    let is_hopper = from(Card::HOPPER) && !from(Card::BLACKWELL);
    Options::current().cudnn && is_hopper && tensor.dtype().size() == 2
}

/// cuBLASLt's families of engines: for the whole product, and for its rows in two parts.
fn products<'a>(
    context: &'a Context,
    problem: Problem,
    workspace: usize,
    out: &Raw,
) -> Vec<Result<Vec<Candidate<'a>>, Failure>> {
    let hardware = &out.client().properties().hardware;
    let processors = hardware.num_streaming_multiprocessors;
    vec![
        matmul::candidates(context, problem, workspace),
        waves::candidates(context, problem, workspace, processors),
    ]
}

/// Runs one pass of a convolution, from the first two operands into the third. Returns false if
/// the device has no library for it.
pub(crate) fn convolve(pass: Pass, geometry: Geometry, operands: [&Raw; 3], add: bool) -> bool {
    let options = Options::current();
    let out = operands[2];
    let device @ CubeDevice::Cuda(_) = &out.gpu().device else {
        return false;
    };
    let dtype = operands[0].dtype();
    let has_cudnn = options.cudnn && libraries::cudnn_for(device, Card::default()).is_some();
    let with_cudnn = has_cudnn && dtype == out.dtype();
    let with_cublas = geometry.is_matmul() && libraries::found().cublas.is_some();
    let problem = Problem {
        pass,
        geometry,
        dtype,
        output_dtype: out.dtype(),
        accumulate: add,
        biased: false,
        // As in PyTorch: convolutions may round their operands, linear layers may not.
        tf32: options.tf32 && geometry.window != Window::POINT,
    };
    let key = format!("{problem:?} cudnn: {with_cudnn}");
    // Tensor cores take channels in eights, so a stem's fast engines pad a copy of the picture.
    let pads = pass == Pass::Weight && geometry.in_channels < 8;
    let padded = usize::from(pads) * geometry.in_pixels() * 8 * out.dtype().size();
    let engine = tune::engine(&key, &operands, padded, |context, workspace| {
        let mut families = Vec::new();
        if with_cublas {
            families = products(context, problem, workspace, out);
        }
        if with_cudnn && !(with_cublas && geometry.window == Window::POINT) {
            families.push(conv::candidates(context, problem));
        }
        families
    });
    engine
        .map(|engine| stream::launch(engine, problem.name(), &operands[..2], &[out]))
        .is_some()
}

/// Writes a linear layer's product, plus `bias` and `addend`, to `out`. Returns false if the device
/// has no library for it.
pub(crate) fn project(
    geometry: Geometry,
    [x, weight]: [&Raw; 2],
    bias: &Raw,
    addend: Option<&Raw>,
    out: &Raw,
) -> bool {
    let has_cublas =
        matches!(out.gpu().device, CubeDevice::Cuda(_)) && libraries::found().cublas.is_some();
    // The kernels that add a bias want rows of whole vectors.
    let sides = [geometry.in_channels, geometry.out_channels];
    if !(has_cublas && geometry.is_matmul() && sides.iter().all(|side| side.is_multiple_of(8))) {
        return false;
    }
    let problem = Problem {
        pass: Pass::Forward,
        geometry,
        dtype: out.dtype(),
        output_dtype: out.dtype(),
        accumulate: addend.is_some(),
        biased: true,
        tf32: false,
    };
    // cuBLASLt takes a bias of the result's type.
    let bias = bias.clone().dense(out.dtype());
    let reads: Vec<_> = [x, weight, &bias].into_iter().chain(addend).collect();
    let operands = [&reads[..], &[out]].concat();
    let engine = tune::engine(
        &format!("{problem:?}"),
        &operands,
        0,
        |context, workspace| products(context, problem, workspace, out),
    );
    engine
        .inspect(|_| ledger::products(geometry.products(), out))
        .map(|engine| stream::launch(engine, problem.name(), &reads, &[out]))
        .is_some()
}
