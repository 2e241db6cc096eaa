//! Burn modules that keep little for the backward pass, and the kernels behind them.
//!
//! Tensors have Burn's usual `[batch, channels, ..]` shapes. Their memory is channels-last, which
//! stock operations read through its strides. Parameters have PyTorch's names and shapes.
//!
//! A layer computes in bf16 or f16 if its input or its weight is, and in f32 otherwise. Statistics
//! and sums are always f32.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use smolder_layers::{Activation, BatchNormConfig, ConvConfig};
//!
//! let device = Device::flex();
//! let conv = ConvConfig::new(3, 8, 3).with_padding(1).init(&device);
//! let norm = BatchNormConfig::new(8).with_activation(Activation::Relu).init(&device);
//! let output = norm.forward(conv.forward(Tensor::<4>::ones([2, 3, 16, 16], &device)));
//! assert_eq!(output.dims(), [2, 8, 16, 16]);
//! ```

mod activation;
mod affine;
mod attention;
mod autodiff;
mod block;
mod channels;
pub mod checksummed;
mod columns;
mod conv;
mod convert;
mod cuda;
pub mod device;
mod dropout;
mod embedding;
mod error;
mod flatten;
mod hash;
mod image;
mod initial;
pub mod keys;
mod launch;
mod linear;
mod loss;
mod matrix;
pub mod memory;
mod norm;
mod pool;
mod quick;
mod random;
pub mod ranks;
mod raw;
mod rows;
mod runner;
mod shape;
mod simd;
mod statistics;
mod tap;
mod transfer;
mod units;
mod update;
mod window;

// A dependency only for its features, which keep LLVM out of the link.
use llvm_sys as _;

pub use activation::Activation;
pub use affine::{activate, add, add_repeated, scale_channels, squeeze_excite};
pub use attention::{KeyValueCache, attention};
pub use channels::Channels;
pub use conv::{Conv, Conv2d, Conv3d, ConvConfig, ConvTranspose, ConvTransposeConfig};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingConfig};
pub use error::Error;
pub use flatten::flatten;
pub use image::Normalization;
pub use linear::{Linear, LinearConfig, Mlp};
pub use loss::{cross_entropy, dice_cross_entropy, linear_cross_entropy, weighted_cross_entropy};
pub use norm::{
    BatchNorm, BatchNormConfig, GroupNorm, GroupNormConfig, LayerNorm, LayerNormConfig,
    trains_batch_norm,
};
pub use pool::{avg_pool, global_avg_pool, max_pool};
pub use runner::catch_kernel_failure;
pub use shape::{concat, narrow, pixels_to_tokens};

/// The parts that a trainer is built from. Models have no need of them.
pub mod backend {
    pub use crate::autodiff::SaturationFlag;
    pub use crate::autodiff::{
        Edge, Gradients, Op, Saved, Schedule, Sink, Var, differentiate, differentiate_into,
        forward_from, on_terms_of,
    };
    pub use crate::cuda::tune::Tuning;
    pub use crate::memory::ledger::{Phase, Span};
    pub use crate::memory::lives::{Life, Lives, Recipe, Turn};
    pub use crate::memory::meta::{ParameterSizes, to_meta_model};
    pub use crate::memory::resident::{Content, place, placed_bytes};
    pub use crate::random::Stream;
    pub use crate::raw::Raw;
    pub use crate::runner::{KernelTime, Runner, Trial, Work, attempt, profile};
    pub use crate::statistics::Statistics;
    pub use crate::transfer::Readback;
    pub use crate::update::{
        Coefficients, Controls, Format, Rule, Slot, blend, flag_not_finite, inspect,
    };
}

/// No lock here guards an invariant that a panic could break halfway.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Sets a thread-local until `work` returns or panics.
fn with_local<T: Copy, R>(
    local: &'static std::thread::LocalKey<std::cell::Cell<T>>,
    value: T,
    work: impl FnOnce() -> R,
) -> R {
    let _restore = scopeguard::guard(local.replace(value), |before| local.set(before));
    work()
}

/// Puts `value` in a thread-local until `work` returns or panics, and gives back what it became.
fn holding<T: Default, R>(
    local: &'static std::thread::LocalKey<std::cell::RefCell<T>>,
    value: T,
    work: impl FnOnce() -> R,
) -> (R, T) {
    let _restore = scopeguard::guard(local.replace(value), |before| local.set(before));
    (work(), local.take())
}

/// Gives a property test the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
