//! What a step computes from a batch.

pub(crate) mod classification;
pub(crate) mod language;
pub(crate) mod segmentation;

use burn::tensor::kind::{Autodiff, Basic};
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};
use smolder_layers::backend::{Raw, on_terms_of};

use crate::Score;

/// The tensors of one batch, on the host. A step converts floats to f32, and integers and booleans
/// to i32, which every device has. A value that would change is an error.
pub type Batch = Vec<TensorData>;

/// The shape and type of each tensor of a [`Batch`].
pub type Shapes = Vec<(Shape, DType)>;

pub(crate) fn shapes_of(batch: &Batch) -> Shapes {
    batch
        .iter()
        .map(|data| (data.shape().clone(), data.dtype()))
        .collect()
}

pub(crate) fn count_bytes(shapes: &Shapes) -> u64 {
    let sizes = shapes
        .iter()
        .map(|(shape, dtype)| shape.num_elements() * dtype.size());
    sizes.sum::<usize>() as u64
}

/// A batch's last tensor holds its targets, so it has a row for each sample.
pub(crate) fn samples_of(shapes: &Shapes) -> usize {
    let rows = shapes.last().and_then(|(shape, _)| shape.first());
    rows.copied().unwrap_or(1)
}

/// `shapes` with `samples` as the first dimension of each, for [`Task::resized`].
pub fn with_samples(shapes: &Shapes, samples: usize) -> Shapes {
    let mut shapes = shapes.clone();
    shapes.iter_mut().for_each(|(shape, _)| shape[0] = samples);
    shapes
}

/// A batch on the device.
#[derive(Debug)]
pub struct Inputs {
    pub(crate) tensors: std::vec::IntoIter<Raw>,
    /// With autodiff in training.
    pub(crate) device: Device,
    pub(crate) dtype: DType,
}

impl Inputs {
    /// The batch's next tensor.
    ///
    /// # Panics
    /// If there is none, or it has another rank or kind.
    pub fn take<const D: usize, K: Autodiff>(&mut self) -> Tensor<D, K> {
        let tensor = self
            .tensors
            .next()
            .expect("the task takes more tensors than the batch has");
        on_terms_of(&self.device, tensor.into_tensor())
    }

    /// How many tensors have not been taken.
    pub fn remaining(&self) -> usize {
        self.tensors.len()
    }

    /// The type of activations in the step's precision.
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

/// The tensors that an evaluation sends back to the host.
#[derive(Debug, Default)]
pub struct Outputs(pub(crate) Vec<Raw>);

impl Outputs {
    /// Adds one.
    #[must_use]
    pub fn with<const D: usize, K: Basic>(mut self, tensor: Tensor<D, K>) -> Self {
        self.0.push(tensor.into());
        self
    }
}

/// How a model of type `M` is trained and judged.
///
/// Unless [`replay`](crate::StepConfig::replay) is off, `loss` and `evaluate` are first called in dry
/// runs, and a GPU then repeats their kernels without calling them. So they, and the model:
///
/// - run the same operations each time for the same shapes, and read no tensor on the host;
/// - take every value that changes from the batch, since a number from the host is recorded once;
/// - keep no tensor for a later call, such as a lazily built mask, since a dry run computes nothing.
pub trait Task<M> {
    /// The batch's mean loss.
    fn loss(&self, model: &M, inputs: Inputs) -> Tensor<1>;

    /// What [`score`](Self::score) needs to know of a batch.
    fn evaluate(&self, model: &M, inputs: Inputs) -> Outputs;

    /// Judges the outputs of [`evaluate`](Self::evaluate), on the host.
    fn score(&self, outputs: Vec<TensorData>) -> Score;

    /// How many terms the mean of [`loss`](Self::loss) has, by which it counts among the parts of
    /// a step. By default these are the elements of the batch's last tensor: its samples, tokens
    /// or pixels.
    fn weight(&self, batch: &Batch) -> f64 {
        batch.last().map_or(1, TensorData::num_elements) as f64
    }

    /// The smallest batch that `model` can learn from. No smaller one is suggested.
    fn least_samples(&self, _model: &M) -> usize {
        1
    }

    /// The shapes of a batch like this one, with so many `samples`. Most tasks can return
    /// [`with_samples`]. Without it no batch size can be searched for, and planning on the CPU
    /// runs stock layers on the whole batch.
    fn resized(&self, _shapes: &Shapes, _samples: usize) -> Option<Shapes> {
        None
    }
}

/// The same values, in memory that its clones share.
pub(crate) fn shared(data: TensorData) -> TensorData {
    let (bytes, shape, dtype) = data.into_parts();
    TensorData::from_bytes(bytes.shared(), shape, dtype)
}
