//! Losses. Each is a mean, in f32.

mod cross_entropy;
mod dice;
mod projected;
mod weighted;

use burn::tensor::DType;

use crate::{Channels, raw::Raw};
pub use cross_entropy::cross_entropy;
pub use dice::dice_cross_entropy;
pub use projected::linear_cross_entropy;
pub use weighted::weighted_cross_entropy;

/// `[batch, classes, ..]` logits and `[batch, ..]` labels, as a row of logits for each label.
fn aligned(logits: Raw, labels: Raw) -> (Raw, Raw) {
    let logits = Channels::Second.admit(logits);
    let shape = logits.shape();
    assert_eq!(
        labels.shape(),
        shape[..shape.len() - 1],
        "each sample or pixel needs one label"
    );
    (logits, labels.dense(DType::I32))
}
