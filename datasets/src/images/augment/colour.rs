//! Changes of colour, after Pillow's `ImageOps` and `ImageEnhance`.

use image::RgbImage;

/// The brightness of a pixel, with the weights of ITU-R BT.601.
pub(crate) fn luma(rgb: &[u8; 3]) -> u8 {
    let [red, green, blue] = rgb.map(u32::from);
    ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
}

/// Gives the middle of an RGB image a fixed mean and spread of brightness. The border is
/// left out, since a bright sky there would hide a dark subject.
pub(crate) fn standardise(pixels: &mut [u8], shape: [usize; 2]) {
    let [middle_rows, middle_columns] = shape.map(|side| side / 4..side - side / 4);
    let rows = pixels
        .as_chunks()
        .0
        .chunks(shape[1])
        .take(middle_rows.end)
        .skip(middle_rows.start);
    let lumas: Vec<_> = rows
        .flat_map(|row| &row[middle_columns.clone()])
        .map(|pixel| f32::from(luma(pixel)))
        .collect();
    let mean = lumas.iter().sum::<f32>() / lumas.len() as f32;
    let variance = lumas.iter().map(|luma| (luma - mean).powi(2)).sum::<f32>() / lumas.len() as f32;
    // The range holds 2.5 deviations to each side. A flat picture stays flat.
    let gain = 51.0 / variance.sqrt().max(1.0);
    pixels
        .iter_mut()
        .for_each(|level| *level = (128.0 + (f32::from(*level) - mean) * gain) as u8);
}

/// Changes every level of every channel alike.
pub(super) fn map(image: &mut RgbImage, change: impl Fn(u8) -> u8) {
    let table: [u8; 256] = std::array::from_fn(|level| change(level as u8));
    (image.iter_mut()).for_each(|level| *level = table[usize::from(*level)]);
}

/// Changes each channel by the table that `make` derives from its histogram.
fn map_by_histogram(image: &mut RgbImage, make: impl Fn(&[usize; 256]) -> Option<[u8; 256]>) {
    let (pixels, _) = image.as_chunks_mut::<3>();
    for channel in 0..3 {
        let mut counts = [0; 256];
        (pixels.iter()).for_each(|pixel| counts[usize::from(pixel[channel])] += 1);
        if let Some(table) = make(&counts) {
            (pixels.iter_mut()).for_each(|p| p[channel] = table[usize::from(p[channel])]);
        }
    }
}

/// Stretches each channel to the full range.
pub(super) fn auto_contrast(image: &mut RgbImage) {
    map_by_histogram(image, |counts| {
        let low = counts.iter().position(|&count| count > 0)?;
        let range = counts.iter().rposition(|&count| count > 0)? - low;
        let stretch = |level: usize| (level.saturating_sub(low) * 255 / range).min(255) as u8;
        (range > 0).then(|| std::array::from_fn(stretch))
    });
}

/// Flattens each channel's histogram.
pub(super) fn equalize(image: &mut RgbImage) {
    map_by_histogram(image, |counts| {
        let brightest = counts.iter().rfind(|&&count| count > 0)?;
        let step = (counts.iter().sum::<usize>() - brightest) / 255;
        let mut below = step / 2;
        let rank = |count| {
            let level = (below / step).min(255) as u8;
            below += count;
            level
        };
        (step > 0).then(|| counts.map(rank))
    });
}

/// Keeps the highest `bits` of each level.
pub(super) fn posterize(image: &mut RgbImage, bits: u32) {
    map(image, |level| level & !(0xff >> bits));
}

/// Inverts the levels from `threshold` up.
pub(super) fn solarize(image: &mut RgbImage, threshold: u32) {
    map(
        image,
        |l| if u32::from(l) < threshold { l } else { 255 - l },
    );
}

/// Adds `amount` to the levels in the darker half.
pub(super) fn lift_shadows(image: &mut RgbImage, amount: u8) {
    map(
        image,
        |l| if l < 128 { l.saturating_add(amount) } else { l },
    );
}

/// Scales the distance of `level` from `plain`.
fn enhance(plain: u8, level: u8, factor: f32) -> u8 {
    (f32::from(plain) + factor * (f32::from(level) - f32::from(plain))) as u8
}

pub(super) fn brightness(image: &mut RgbImage, factor: f32) {
    map(image, |level| enhance(0, level, factor));
}

pub(super) fn contrast(image: &mut RgbImage, factor: f32) {
    let (pixels, _) = image.as_chunks();
    let sum: usize = pixels.iter().map(|pixel| usize::from(luma(pixel))).sum();
    let mean = ((sum + pixels.len() / 2) / pixels.len()) as u8;
    map(image, |level| enhance(mean, level, factor));
}

pub(super) fn saturation(image: &mut RgbImage, factor: f32) {
    for pixel in image.as_chunks_mut().0 {
        let grey = luma(pixel);
        *pixel = pixel.map(|level| enhance(grey, level, factor));
    }
}

/// Scales the distance from a smoothed copy. The border stays as it is.
pub(super) fn sharpness(image: &mut RgbImage, factor: f32) {
    let (source, row) = (image.to_vec(), 3 * image.width() as usize);
    let rows = image.chunks_exact_mut(row).skip(1);
    for (out, around) in rows.zip(source.windows(3 * row).step_by(row)) {
        let column = |at: usize| (0..3).map(|y| u16::from(around[y * row + at])).sum::<u16>();
        let columns: Vec<_> = (0..row).map(column).collect();
        for (level, near) in out[3..].iter_mut().zip(columns.windows(7)) {
            let smooth = (near[0] + near[3] + near[6] + 4 * u16::from(*level) + 6) / 13;
            *level = enhance(smooth as u8, *level, factor);
        }
    }
}
