//! Adapts the convolutions that read the input to another number of channels.

use burn::tensor::TensorData;

/// The shortcut of a U-Net's first block, which reads the input beside its first convolution.
const UNET_SHORTCUT: &str = "down.0.skip.weight";

/// Returns the key of the first convolution among a model's `shapes`, in module order.
pub(super) fn find_first_conv(shapes: &[(String, Vec<usize>)]) -> Option<&str> {
    let first = shapes.iter().find(|(_, shape)| shape.len() >= 4);
    first.map(|(key, _)| key.as_str())
}

/// Adapts the weight of an input convolution from or to one channel, as timm's `adapt_input_conv`
/// does, so that a gray image gives the same output. Any other tensor is returned unchanged.
pub(super) fn adapt_input_conv(
    key: &str,
    data: TensorData,
    expected: &[usize],
    first_conv: Option<&str>,
) -> TensorData {
    let actual = data.shape().to_vec();
    let (&[outputs, from, ref kernel @ ..], &[_, to, ..]) = (&actual[..], expected) else {
        return data;
    };
    let is_adaptable = (first_conv == Some(key) || key == UNET_SHORTCUT)
        && from != to
        && from.min(to) == 1
        && (outputs, kernel) == (expected[0], &expected[2..]);
    if !is_adaptable {
        return data;
    }
    let tap_count: usize = kernel.iter().product();
    let values: Vec<f32> = data.iter().collect();
    let adapted = values.chunks(from * tap_count).flat_map(|filter| {
        (0..to * tap_count).map(move |index| {
            let taps = filter[index % tap_count..].iter().step_by(tap_count);
            taps.sum::<f32>() / to as f32
        })
    });
    TensorData::new(adapted.collect(), expected.to_vec())
}
