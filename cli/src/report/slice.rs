//! One plane of a case as a picture, under a mask.

use std::array;

use image::{Rgb, RgbImage};
use smolder_datasets::Case;

const LARGEST_SIDE: usize = 256;
const OPACITY: f32 = 0.6;
/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [[u8; 3]; 7] = [
    [230, 159, 0],
    [86, 180, 233],
    [0, 158, 115],
    [204, 121, 167],
    [240, 228, 66],
    [0, 114, 178],
    [213, 94, 0],
];

/// Of a foreground class. Those past the table get bright ones that differ from their neighbours'.
pub fn colour(class: u8) -> [u8; 3] {
    let listed = COLOURS.get(usize::from(class).wrapping_sub(1)).copied();
    listed.unwrap_or([97u8, 57, 163].map(|stride| 64 + class.wrapping_mul(stride) % 192))
}

pub struct Slice<'a> {
    case: &'a Case,
    pub number: usize,
    height: usize,
    width: usize,
    /// The plane's red, green and blue values.
    channels: [Vec<f32>; 3],
}

impl<'a> Slice<'a> {
    /// The plane with the most true foreground, or failing that the most predicted.
    pub fn fullest(case: &'a Case, truth: &[u8], predicted: &[u8]) -> Self {
        let shape = case.input_shape();
        let (height, width) = (shape[shape.len() - 2], shape[shape.len() - 1]);
        let planes = truth
            .chunks(height * width)
            .zip(predicted.chunks(height * width));
        let filled = |plane: &[u8]| {
            plane
                .iter()
                .filter(|&&class| is_foreground(case, class))
                .count()
        };
        let fullest = planes
            .enumerate()
            .max_by_key(|(_, (truth, predicted))| (filled(truth), filled(predicted)));
        let number = fullest.map_or(0, |plane| plane.0);
        let read_plane = |channel| {
            case.restore_channel(channel)[number * height * width..][..height * width].to_vec()
        };
        // Other channels are modalities, not colors, so only the first is shown.
        let channels = match (shape.len(), case.channels()) {
            (2, 3..) => array::from_fn(read_plane),
            _ => array::repeat(read_plane(0)),
        };
        Self {
            case,
            number,
            height,
            width,
            channels,
        }
    }

    pub fn draw(&self, mask: Option<&[u8]>) -> RgbImage {
        let Self {
            case,
            number,
            height,
            width,
            ref channels,
        } = *self;
        let is_volume = case.shape().len() == 3;
        let start = number * height * width;
        let (low, high) = window(channels.concat());
        let stride = height.max(width).div_ceil(LARGEST_SIDE);
        let [columns, rows] = [width, height].map(|side| side.div_ceil(stride) as u32);
        RgbImage::from_fn(columns, rows, |x, y| {
            let (x, y) = (x as usize * stride, y as usize * stride);
            // A volume's rows run towards anterior, which belongs at the top.
            let place = if is_volume { height - 1 - y } else { y } * width + x;
            let class = mask.map_or(0, |mask| mask[start + place]);
            let opacity = if is_foreground(case, class) {
                OPACITY
            } else {
                0.0
            };
            Rgb(array::from_fn(|channel| {
                let level = ((channels[channel][place] - low) / (high - low)).clamp(0.0, 1.0);
                (255.0 * level * (1.0 - opacity) + f32::from(colour(class)[channel]) * opacity)
                    as u8
            }))
        })
    }
}

fn is_foreground(case: &Case, class: u8) -> bool {
    class > 0 && !case.is_ignored(class)
}

/// Black and white. A few extreme voxels must not darken all the others.
fn window(mut values: Vec<f32>) -> (f32, f32) {
    let (last, tail) = (values.len() - 1, values.len() / 200);
    let [low, high] =
        [tail, last - tail].map(|rank| *values.select_nth_unstable_by(rank, f32::total_cmp).1);
    (low, high.max(low + 1e-3))
}
