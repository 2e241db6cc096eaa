use burn::tensor::activation::{log_softmax, softmax};
use burn::tensor::{DType, Int, Tensor};
use smolder_layers::{
    cross_entropy, dice_cross_entropy, linear_cross_entropy, weighted_cross_entropy,
};

use super::{Arguments, compare, indices};
use crate::support::{on_each_device, on_each_path, scalar};

/// The cross-entropy of `[samples, classes]` against [`indices`].
fn plain(logits: Tensor<2>, smoothing: f32) -> Tensor<1> {
    let ([samples, classes], log_p) = (logits.dims(), log_softmax(logits, 1));
    let labels = indices(classes, [samples, 1], &log_p.device());
    -(log_p.clone().gather(1, labels).mean() * (1.0 - smoothing) + log_p.mean() * smoothing)
}

fn pixels_as_rows(logits: Tensor<4>) -> Tensor<2> {
    logits.permute([0, 2, 3, 1]).flatten(0, 2)
}

fn plain_projected(a: &mut Arguments, smoothing: f32) -> Tensor<1> {
    let x = a.tensor::<3>().flatten::<2>(0, 1);
    plain(x.matmul(a.tensor::<2>().transpose()), smoothing)
}

#[test]
fn cross_entropies() {
    on_each_path(|target| {
        for (samples, classes, smoothing) in
            [(32, 5, 0.0), (7, 1003, 0.1), (1, 2, 0.0), (1300, 3, 0.2)]
        {
            compare(
                target,
                "cross-entropy",
                &[&[samples, classes]],
                |a| {
                    cross_entropy(
                        a.tensor::<2>(),
                        indices(classes, [samples], &target.device),
                        smoothing,
                    )
                },
                |a| plain(a.tensor(), smoothing),
            );
        }
    });
}

/// With so many classes, the weights reach a GPU in several launches.
#[test]
fn weighted_cross_entropies() {
    on_each_path(|target| {
        for (samples, classes, smoothing) in [(32, 5, 0.0), (7, 1003, 0.1), (1300, 3, 0.2)] {
            let weights: Vec<_> = (0..classes)
                .map(|class| 0.25 + (class % 7) as f32)
                .collect();
            compare(
                target,
                "weighted cross-entropy",
                &[&[samples, classes]],
                |a| {
                    let labels = indices(classes, [samples], &target.device);
                    weighted_cross_entropy(a.tensor::<2>(), labels, &weights, smoothing)
                },
                |a| {
                    let log_p = log_softmax(a.tensor::<2>(), 1);
                    let labels = indices(classes, [samples, 1], &log_p.device());
                    let weights = Tensor::<1>::from_data(&weights[..], &log_p.device());
                    let weights = weights.unsqueeze::<2>().repeat_dim(0, samples);
                    let terms = log_p * weights.clone();
                    let own = terms.clone().gather(1, labels.clone()).mean();
                    -(own * (1.0 - smoothing) + terms.mean() * smoothing)
                        / weights.gather(1, labels).mean()
                },
            );
        }
    });
}

#[test]
fn a_wrong_label_has_no_weighted_loss() {
    on_each_device(|target| {
        for label in [-1, 2] {
            let logits = Tensor::<2>::from_data([[1.0, 2.0]; 2], &target.device);
            let labels = Tensor::<1, Int>::from_data([0, label], &target.device);
            let loss = weighted_cross_entropy(logits, labels, &[1.0, 2.0], 0.0);
            assert!(scalar(loss).is_nan(), "{}", target.name);
        }
    });
}

#[test]
fn large_logits_stay_finite_and_a_wrong_label_does_not() {
    on_each_device(|target| {
        let loss = |label| {
            let logits = Tensor::<2>::from_data([[1000.0, 990.0, -1000.0]], &target.device);
            scalar(cross_entropy(
                logits,
                Tensor::<1, Int>::from_data([label], &target.device),
                0.0,
            ))
        };
        assert!((loss(1) - 10.0).abs() < 1e-3, "{}", target.name);
        assert!(loss(3).is_nan() && loss(-1).is_nan(), "{}", target.name);
    });
}

#[test]
fn a_label_for_each_pixel() {
    on_each_path(|target| {
        for [n, classes, h, w] in [[2, 3, 9, 7], [1, 20, 5, 13]] {
            compare(
                target,
                "pixel cross-entropy",
                &[&[n, classes, h, w]],
                |a| {
                    cross_entropy(
                        a.tensor::<4>(),
                        indices(classes, [n, h, w], &target.device),
                        0.1,
                    )
                },
                |a| plain(pixels_as_rows(a.tensor()), 0.1),
            );
        }
    });
}

#[test]
fn dice() {
    on_each_path(|target| {
        // The last has classes that no pixel belongs to.
        for [n, classes, h, w] in [[2, 2, 9, 7], [3, 3, 17, 19], [2, 8, 5, 5], [1, 13, 2, 3]] {
            compare(
                target,
                "Dice",
                &[&[n, classes, h, w]],
                |a| {
                    dice_cross_entropy(a.tensor::<4>(), indices(classes, [n, h, w], &target.device))
                },
                |a| {
                    let logits = pixels_as_rows(a.tensor());
                    let labels = indices(classes, [n * h * w], &logits.device());
                    compute_reference_dice(logits, labels)
                },
            );
        }
    });
}

fn compute_reference_dice(logits: Tensor<2>, labels: Tensor<1, Int>) -> Tensor<1> {
    let classes = logits.dims()[1];
    let log_p = log_softmax(logits.clone(), 1);
    let cross_entropy = -log_p.gather(1, labels.clone().unsqueeze_dim(1)).mean();
    let (truth, p) = (labels.one_hot::<2>(classes).float(), softmax(logits, 1));
    let overlap = (p.clone() * truth.clone()).sum_dim(0);
    let scores = (overlap * 2.0 + 1e-5) / ((p + truth).sum_dim(0) + 1e-5);
    cross_entropy + 1.0 - scores.narrow(1, 1, classes - 1).mean()
}

/// The reference selects the other pixels first. With 256 classes, 255 is a class.
#[test]
fn dice_excludes_pixels_with_label_255() {
    on_each_path(|target| {
        for [n, classes, h, w] in [[2, 2, 9, 7], [3, 4, 23, 19], [1, 256, 3, 4]] {
            let get_label = |row| if row % 3 == 1 { 255 } else { row % classes };
            let labels: Vec<_> = (0..n * h * w).map(|row| get_label(row) as i32).collect();
            let scored_rows = (0..n * h * w).filter(|&row| get_label(row) < classes);
            let scored_rows: Vec<_> = scored_rows.map(|row| row as i32).collect();
            compare(
                target,
                "Dice with ignored pixels",
                &[&[n, classes, h, w]],
                |a| {
                    let labels = Tensor::<1, Int>::from_data(&labels[..], &target.device);
                    dice_cross_entropy(a.tensor::<4>(), labels.reshape([n, h, w]))
                },
                |a| {
                    let logits = pixels_as_rows(a.tensor());
                    let [labels, rows] = [&labels, &scored_rows]
                        .map(|values| Tensor::<1, Int>::from_data(&values[..], &logits.device()));
                    compute_reference_dice(logits.select(0, rows.clone()), labels.select(0, rows))
                },
            );
        }
    });
}

#[test]
fn dice_is_zero_if_all_pixels_are_ignored() {
    on_each_device(|target| {
        let logits = Tensor::<3>::from_data([[[1.0, 2.0], [0.5, 3.0]]], &target.device);
        let labels = Tensor::<2, Int>::from_data([[255, 255]], &target.device);
        let loss = scalar(dice_cross_entropy(logits, labels));
        assert!(loss.abs() < 1e-6, "{}: {loss}", target.name);
    });
}

#[test]
fn logits_that_never_exist_whole() {
    on_each_path(|target| {
        for (batch, length, features, classes, smoothing) in [
            (2, 35, 32, 1003, 0.0),
            (3, 5, 13, 65, 0.1),
            (1, 1, 8, 64, 0.0),
        ] {
            compare(
                target,
                "linear cross-entropy",
                &[&[batch, length, features], &[classes, features]],
                |a| {
                    let labels = indices(classes, [batch, length], &target.device);
                    linear_cross_entropy(a.tensor(), a.tensor(), labels, smoothing)
                },
                |a| plain_projected(a, smoothing),
            );
        }
    });
}

/// Copies of one sample have its mean loss, which keeps the reference small. No chunk ends where a
/// copy does.
#[test]
fn logits_in_several_chunks() {
    let (length, classes) = (7, 50257);
    on_each_path(|target| {
        let copies = 600 / target.dtype().size();
        compare(
            target,
            "chunked cross-entropy",
            &[&[1, length, 8], &[classes, 8]],
            |a| {
                let x = a.tensor::<3>().cast(DType::F32).repeat_dim(0, copies);
                let labels = indices(classes, [1, length], &target.device).repeat_dim(0, copies);
                linear_cross_entropy(x, a.tensor(), labels, 0.0)
            },
            |a| plain_projected(a, 0.0),
        );
    });
}
