use burn::tensor::module::max_pool2d;
use burn::tensor::{Device, Tensor, ops::MaxPoolOptions};
use rand::RngExt;
use smolder_layers::{Normalization, avg_pool, global_avg_pool, max_pool};

use super::{assert_matches_reference, cases, compare};
use crate::support::{formula::integers, on_each_path, values};

#[test]
fn max_pools() {
    on_each_path(|target| {
        let mut random = cases();
        for (k, s, p) in [(3, 2, 1), (2, 2, 0), (3, 1, 1), (2, 3, 1)] {
            for channels in [16, 3] {
                let shape = [
                    2,
                    channels,
                    random.random_range(3..14),
                    random.random_range(3..14),
                ];
                compare(
                    target,
                    &format!("max pool {k} {s} {p}"),
                    &[&shape],
                    |a| max_pool(a.tensor::<4>(), k, s, p),
                    |a| {
                        max_pool2d(
                            a.tensor(),
                            MaxPoolOptions::new([k; 2])
                                .with_stride([s; 2])
                                .with_padding([p; 2]),
                        )
                    },
                );
            }
        }
    });
}

#[test]
fn average_pools() {
    on_each_path(|target| {
        for (k, shape) in [(2, [2, 24, 8, 6]), (2, [3, 7, 7, 9]), (3, [2, 1, 10, 6])] {
            let [n, c, h, w] = shape;
            let (h, w) = (h / k, w / k);
            compare(
                target,
                &format!("average pool {k}"),
                &[&shape],
                |a| avg_pool(a.tensor::<4>(), k),
                |a| {
                    let x = a.tensor::<4>().narrow(2, 0, h * k).narrow(3, 0, w * k);
                    x.reshape([n * c, h, k, w, k])
                        .mean_dims(&[2, 4])
                        .reshape([n, c, h, w])
                },
            );
        }
    });
}

#[test]
fn global_average_pools() {
    on_each_path(|target| {
        for shape in [[3, 512, 7, 7], [2, 5, 1, 1], [1, 6, 70, 90]] {
            compare(
                target,
                "average pool",
                &[&shape],
                |a| global_avg_pool(a.tensor::<4>()),
                |a| {
                    a.tensor::<4>()
                        .mean_dims(&[2, 3])
                        .reshape([shape[0], shape[1]])
                },
            );
        }
    });
}

#[test]
fn bytes_become_normalised_images() {
    let normalization = Normalization {
        mean: vec![0.5, 0.4, 0.3],
        deviation: vec![0.2, 0.25, 0.5],
    };
    let bytes: Vec<u8> = integers("pixels", 256, 3 * 5 * 7 * 3)
        .iter()
        .map(|&b| b as u8)
        .collect();
    let want = bytes.iter().enumerate().map(|(index, &byte)| {
        (f32::from(byte) / 255.0 - normalization.mean[index % 3])
            / normalization.deviation[index % 3]
    });
    let want = Tensor::<1>::from_data(&want.collect::<Vec<_>>()[..], &Device::flex());
    let want = values(want.reshape([3, 5, 7, 3]).permute([0, 3, 1, 2]));
    on_each_path(|target| {
        let packed = Tensor::from_data(Normalization::pack(bytes.clone()), &target.device);
        let images = normalization.apply(packed, [3, 5, 7], target.dtype());
        assert_eq!(
            (images.dims(), images.dtype()),
            ([3, 3, 5, 7], target.dtype())
        );
        let tolerance = if target.dtype().size() == 4 {
            1e-6
        } else {
            4e-3
        };
        assert_matches_reference(&values(images), &want, tolerance, &target.name);
    });
}
