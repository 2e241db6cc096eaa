//! The soft Dice loss, for masks in which the background is most of the image.

use burn::tensor::{DType, Int, Tensor as BurnTensor};
use cubecl::prelude::*;
use rayon::prelude::*;

use super::cross_entropy::{self, Target};
use crate::columns::tile::{QUAD, Tile, Tiling, write_sums};
use crate::columns::{Columns, partial::Partial};
use crate::launch::{cube_dim, threads};
use crate::memory::watch;
use crate::{autodiff::Op, raw::Raw};

/// Keeps a class that is neither there nor predicted from dividing zero by zero.
const SMOOTH: f32 = 1e-5;

/// The label of pixels that are excluded from the loss, unless it is the index of a class.
const IGNORE_INDEX: i32 = 255;

/// Cross-entropy plus one minus the soft Dice score, of `[batch, classes, ..]` logits against
/// `[batch, ..]` labels. The score is taken over the whole batch, and averaged over the classes
/// but the first, which is the background.
///
/// With at most 255 classes, pixels with the label 255 are excluded from both terms and get a zero
/// gradient. The loss is 0 if all pixels are excluded.
pub fn dice_cross_entropy<const D: usize, const L: usize>(
    logits: BurnTensor<D>,
    labels: BurnTensor<L, Int>,
) -> BurnTensor<1> {
    let (classes, mut op) = (logits.dims()[1], Op::new());
    assert!(
        classes > 1,
        "the Dice loss needs a class beside the background"
    );
    let (logits, edge) = op.input(logits);
    let (logits, labels) = super::aligned(logits, labels.into());
    let target = Target {
        classes,
        stride: classes,
        smoothing: 0.0,
    };
    let [losses, normalisers] = cross_entropy::forward(&logits, &labels, target);
    let pixels = Pixels {
        logits,
        labels,
        normalisers,
        classes,
    };
    let loss_sum = cross_entropy::total(&pixels.zero_ignored(losses), 1.0);
    let (loss, slopes) = score(pixels.sums().both(), loss_sum);
    op.finish(loss, move |gradient, gradients| {
        let d_logits = pixels.backward(&slopes, &gradient.dense(DType::F32));
        gradients.give(&edge, d_logits.channels_first());
    })
}

struct Pixels {
    logits: Raw,
    labels: Raw,
    normalisers: Raw,
    classes: usize,
}

#[cube]
fn is_ignored(label: i32, classes: usize) -> bool {
    label == IGNORE_INDEX && label >= classes as i32
}

#[cube(launch_unchecked)]
fn zero_ignored_kernel(losses: &mut [f32], labels: &[i32], rows: usize, classes: usize) {
    if ABSOLUTE_POS < rows {
        let is_excluded = is_ignored(labels[ABSOLUTE_POS], classes);
        losses[ABSOLUTE_POS] = select(is_excluded, 0.0f32, losses[ABSOLUTE_POS]);
    }
}

/// A pixel's part in a class's overlap, and in the sum of its predicted and true sizes.
#[cube]
fn parts(logit: f32, normaliser: f32, class: usize, label: i32, classes: usize) -> (f32, f32) {
    let predicted = f32::exp(logit - normaliser);
    let predicted = select(is_ignored(label, classes), 0.0f32, predicted);
    let truth = select(class as i32 == label, 1.0f32, 0.0f32);
    (predicted * truth, predicted + truth)
}

impl Pixels {
    /// Sets the per-pixel `losses` of ignored pixels to zero.
    fn zero_ignored(&self, mut losses: Raw) -> Raw {
        let (labels, classes) = (&self.labels, self.classes);
        if !losses.is_gpu() {
            let rows = losses.slice_mut::<f32>().iter_mut();
            watch::kernel(|| {
                for (loss, &label) in rows.zip(labels.slice::<i32>()) {
                    *loss = select(is_ignored(label, classes), 0.0, *loss);
                }
            });
            return losses;
        }
        // SAFETY: there is a loss for each label.
        unsafe {
            zero_ignored_kernel::launch_unchecked(
                losses.client(),
                threads(labels.count()),
                cube_dim(),
                losses.arg(),
                labels.arg(),
                labels.count(),
                classes,
            );
        }
        losses
    }

    fn sums(&self) -> Partial {
        const PART: usize = 1024;
        let (columns, classes) = (Columns::whole(&self.logits), self.classes);
        if !self.logits.is_gpu() {
            let mut partial = Partial::new(&self.logits, columns, columns.rows.div_ceil(PART));
            let (labels, normalisers) =
                (self.labels.slice::<i32>(), self.normalisers.slice::<f32>());
            let sums = partial.sums.slice_mut::<f32>().par_chunks_mut(2 * classes);
            watch::kernel(|| {
                sums.zip(self.logits.slice::<f32>().par_chunks(PART * classes))
                    .enumerate()
                    .for_each(|(part, (sums, logits))| {
                        for (at, &logit) in logits.iter().enumerate() {
                            let (row, class) = (part * PART + at / classes, at % classes);
                            let (overlap, size) =
                                parts(logit, normalisers[row], class, labels[row], classes);
                            sums[class] += overlap;
                            sums[classes + class] += size;
                        }
                    })
            });
            return partial;
        }
        let tiling = Tiling::new(columns, &self.logits, true);
        let partial = tiling.partial(&self.logits);
        // SAFETY: there is a label and a normaliser for each row of the logits.
        unsafe {
            sums_kernel::launch_unchecked(
                self.logits.client(),
                tiling.cubes(),
                cube_dim(),
                tiling.width,
                self.logits.arg(),
                self.labels.arg(),
                self.normalisers.arg(),
                partial.sums.arg(),
                tiling.launch(),
                classes,
                self.logits.elem(),
            );
        }
        partial
    }

    fn backward(self, slopes: &Raw, gradient: &Raw) -> Raw {
        let Self {
            logits,
            labels,
            normalisers,
            classes,
        } = self;
        let mut logits = logits.into_writable();
        if !logits.is_gpu() {
            let rows = logits
                .slice_mut::<f32>()
                .par_chunks_mut(classes)
                .zip(labels.slice::<i32>());
            watch::kernel(|| {
                rows.zip(normalisers.slice::<f32>())
                    .with_min_len(1024)
                    .for_each(|((row, &label), &normaliser)| {
                        if is_ignored(label, classes) {
                            return row.fill(0.0);
                        }
                        let mean_factor = slopes.slice::<f32>()[2 * classes];
                        let pull = |class, logit: f32| {
                            pull(logit, normaliser, class, label, slopes.slice())
                        };
                        let mean = row
                            .iter()
                            .enumerate()
                            .map(|(class, &logit)| pull(class, logit).1)
                            .sum();
                        for (class, logit) in row.iter_mut().enumerate() {
                            *logit = error(
                                pull(class, *logit),
                                mean,
                                class as i32 == label,
                                mean_factor,
                            ) * gradient.slice::<f32>()[0];
                        }
                    })
            });
            return logits;
        }
        // SAFETY: as in `sums`, and `slopes` has `2 * classes + 1` elements.
        unsafe {
            backward_kernel::launch_unchecked(
                logits.client(),
                threads(labels.count()),
                cube_dim(),
                logits.arg(),
                labels.arg(),
                normalisers.arg(),
                slopes.arg(),
                gradient.arg(),
                labels.count(),
                classes,
                logits.elem(),
            );
        }
        logits
    }
}

#[cube(launch_unchecked)]
fn sums_kernel<F: Float, N: Size>(
    logits: &[Vector<F, N>],
    labels: &[i32],
    normalisers: &[f32],
    partial: &mut [Vector<f32, N>],
    tile: &Tile,
    classes: usize,
    #[define(F)] _type: ElemType,
) {
    let mut overlaps = Vector::<f32, N>::new(0.0);
    let mut sizes = Vector::<f32, N>::new(0.0);
    if tile.is_active() {
        for quad in range_stepped(tile.first_quad(), tile.quads(), tile.quad_step()) {
            for row in quad * QUAD..(quad * QUAD + QUAD).min(tile.rows) {
                let values = Vector::<f32, N>::cast_from(logits[tile.at(row)]);
                #[unroll]
                for i in 0..N::value() {
                    let class = tile.column() * N::value() + i;
                    let (overlap, size) = parts(
                        values.extract(i),
                        normalisers[row],
                        class,
                        labels[row],
                        classes,
                    );
                    overlaps.insert(i, overlaps.extract(i) + overlap);
                    sizes.insert(i, sizes.extract(i) + size);
                }
            }
        }
    }
    write_sums(tile, overlaps, sizes, partial);
}

/// Turns `loss` from the cross-entropy's sum into its mean plus the Dice loss. Also returns each
/// class's two slopes: those of the Dice loss for a pixel's probability where the class is not the
/// label, and where it is. The reciprocal of the count of scored pixels follows them.
fn score([overlaps, sizes]: [Raw; 2], mut loss: Raw) -> (Raw, Raw) {
    let classes = sizes.count();
    let mut slopes = loss.empty(&[2 * classes + 1], DType::F32);
    if !loss.is_gpu() {
        let (total, gradients) = (loss.slice_mut(), slopes.slice_mut());
        watch::kernel(|| add_score(overlaps.slice(), sizes.slice(), total, gradients, classes));
        return (loss, slopes);
    }
    // SAFETY: there are sums and slopes for each class, and the loss is a scalar.
    unsafe {
        let (grid, dim) = (CubeCount::new_single(), CubeDim::new_single());
        score_kernel::launch_unchecked(
            loss.client(),
            grid,
            dim,
            overlaps.arg(),
            sizes.arg(),
            loss.arg(),
            slopes.arg(),
            classes,
        );
    }
    (loss, slopes)
}

#[cube]
#[allow(clippy::needless_range_loop, reason = "a kernel loops over ranges")]
fn add_score(
    overlaps: &[f32],
    sizes: &[f32],
    loss: &mut [f32],
    slopes: &mut [f32],
    classes: usize,
) {
    // A scored pixel adds 2 to the sizes: its probabilities sum to 1, and so does its one-hot label.
    let mut size_sum = 0.0f32;
    for class in 0..classes {
        size_sum += sizes[class];
    }
    let mean_factor = 1.0f32 / f32::max(f32::round(0.5 * size_sum), 1.0f32);
    loss[0] *= mean_factor;
    slopes[2 * classes] = mean_factor;
    for class in 0..classes {
        let weight = select(class == 0, 0.0f32, 1.0f32 / (classes - 1) as f32);
        let size = sizes[class] + SMOOTH;
        let score = (2.0 * overlaps[class] + SMOOTH) / size;
        loss[0] += weight * (1.0 - score);
        slopes[2 * class] = weight * score / size;
        slopes[2 * class + 1] = weight * (score - 2.0) / size;
    }
}

#[cube(launch_unchecked)]
fn score_kernel(
    overlaps: &[f32],
    sizes: &[f32],
    loss: &mut [f32],
    slopes: &mut [f32],
    classes: usize,
) {
    add_score(overlaps, sizes, loss, slopes, classes);
}

/// A probability, and that times its slope.
#[cube]
fn pull(logit: f32, normaliser: f32, class: usize, label: i32, slopes: &[f32]) -> (f32, f32) {
    let predicted = f32::exp(logit - normaliser);
    (
        predicted,
        predicted * slopes[2 * class + select(class as i32 == label, 1usize, 0usize)],
    )
}

/// Both losses' gradient for one logit. `mean` is the sum of the pixel's [`pull`]s.
#[cube]
fn error(pulled: (f32, f32), mean: f32, is_label: bool, mean_factor: f32) -> f32 {
    let (predicted, pull) = pulled;
    pull - predicted * mean + (predicted - select(is_label, 1.0f32, 0.0f32)) * mean_factor
}

#[cube(launch_unchecked)]
fn backward_kernel<F: Float>(
    logits: &mut [F],
    labels: &[i32],
    normalisers: &[f32],
    slopes: &[f32],
    gradient: &[f32],
    rows: usize,
    classes: usize,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < rows {
        let (start, label, normaliser) = (
            ABSOLUTE_POS * classes,
            labels[ABSOLUTE_POS],
            normalisers[ABSOLUTE_POS],
        );
        let mut mean = 0.0f32;
        for class in 0..classes {
            let (_, part) = pull(
                f32::cast_from(logits[start + class]),
                normaliser,
                class,
                label,
                slopes,
            );
            mean += part;
        }
        for class in 0..classes {
            let pulled = pull(
                f32::cast_from(logits[start + class]),
                normaliser,
                class,
                label,
                slopes,
            );
            let d_logit =
                error(pulled, mean, class as i32 == label, slopes[2 * classes]) * gradient[0];
            logits[start + class] =
                F::cast_from(select(is_ignored(label, classes), 0.0f32, d_logit));
        }
    }
}
