use burn::tensor::Tensor;
use burn::tensor::module::{conv_transpose2d, conv_transpose3d, conv2d, conv3d};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use rand::RngExt;
use smolder_layers::{Conv, ConvConfig, ConvTranspose, ConvTransposeConfig};

use super::{Arguments, cases, compare_convolution};
use crate::support::{Target, on_each_path, on_paths_where};

fn layer<const D: usize>(config: &ConvConfig, arguments: &mut Arguments) -> Conv<D> {
    let weight = arguments.param();
    let mut conv = config.init(&weight.device());
    (conv.weight, conv.bias) = (weight, Some(arguments.param()));
    conv
}

fn options<const N: usize>(c: &ConvConfig) -> ConvOptions<N> {
    ConvOptions::new([c.stride; N], [c.padding; N], [c.dilation; N], c.groups)
}

fn check_2d(target: &Target, c: &ConvConfig, [batch, height, width]: [usize; 3]) {
    compare_convolution(
        target,
        &format!("{:?}", options::<2>(c)),
        &[
            &[batch, c.in_channels, height, width],
            &[c.out_channels, c.in_channels / c.groups, c.kernel, c.kernel],
            &[c.out_channels],
        ],
        |a| {
            let x = a.tensor::<4>();
            layer(c, a).forward(x)
        },
        |a| conv2d(a.tensor(), a.tensor(), Some(a.tensor()), options(c)),
    );
}

#[test]
fn the_convolutions_of_a_resnet() {
    let conv = |inputs, outputs, kernel: usize, stride| {
        ConvConfig::new(inputs, outputs, kernel)
            .with_stride(stride)
            .with_padding(kernel / 2)
    };
    on_each_path(|target| {
        check_2d(target, &conv(3, 64, 7, 2), [2, 33, 30]);
        check_2d(target, &conv(64, 72, 3, 1), [3, 9, 14]);
        check_2d(target, &conv(16, 32, 3, 2), [2, 15, 16]);
        check_2d(target, &conv(136, 64, 1, 1), [5, 7, 7]);
        check_2d(target, &conv(16, 40, 1, 2), [2, 7, 8]);
        check_2d(target, &conv(8, 8, 3, 1), [1, 1, 1]);
        // Each shape of the portable kernels' tiles, and a pass that is split many times.
        check_2d(target, &conv(24, 136, 3, 2), [2, 21, 20]);
        check_2d(target, &conv(1, 16, 3, 1), [3, 70, 70]);
        check_2d(target, &conv(3, 40, 4, 4), [2, 16, 20]);
        check_2d(target, &conv(40, 40, 2, 2), [2, 129, 127]);
        check_2d(target, &conv(3, 32, 1, 1), [2, 13, 12]);
        check_2d(target, &conv(32, 2, 1, 1), [2, 13, 12]);
        // More pixels than the CPU takes at once, with a weight that one thread takes and one that
        // all share.
        if target.is_cpu() {
            check_2d(target, &conv(64, 4, 3, 1), [2, 45, 47]);
            check_2d(target, &conv(256, 120, 3, 1), [2, 24, 23]);
        }
    });
}

#[test]
fn odd_convolutions() {
    on_each_path(|target| {
        let mut random = cases();
        for case in 0..if target.is_cpu() { 200 } else { 6 } {
            let mut pick = |least, most| random.random_range(least..=most);
            let (groups, kernel, dilation) = (pick(1, 3), pick(1, 4), pick(1, 2));
            let config = ConvConfig::new(groups * pick(1, 9), groups * pick(1, 9), kernel)
                .with_groups(groups)
                .with_dilation(dilation)
                .with_stride(pick(1, 3))
                .with_padding(pick(0, kernel));
            // The last are large enough for the CPU to deal their pixels out to threads.
            let reach = (kernel - 1) * dilation + if case < 160 { 1 } else { 70 };
            check_2d(
                target,
                &config,
                [pick(1, 3), reach + pick(0, 9), reach + pick(0, 9)],
            );
        }
    });
}

/// Only the first three are linear layers.
#[test]
fn a_window_as_large_as_its_input() {
    let conv = |inputs, kernel| ConvConfig::new(inputs, 24, kernel);
    on_each_path(|target| {
        let cases = [
            (conv(16, 7), [7, 7]),
            (conv(3, 2).with_stride(2), [2, 2]),
            (conv(5, 1).with_dilation(2), [1, 1]),
            (conv(8, 3), [3, 4]),
            (conv(8, 3).with_groups(2), [3, 3]),
            (conv(8, 3).with_padding(1).with_stride(3), [3, 3]),
            (conv(8, 3).with_padding(1).with_dilation(2), [3, 3]),
        ];
        for (config, size) in &cases[..if target.is_cpu() { cases.len() } else { 2 }] {
            check_2d(target, config, [5, size[0], size[1]]);
        }
    });
}

#[test]
fn a_volume() {
    let c = ConvConfig::new(4, 12, 3).with_stride(2).with_padding(1);
    on_each_path(|target| {
        compare_convolution(
            target,
            "conv3d",
            &[&[2, 4, 5, 8, 7], &[12, 4, 3, 3, 3], &[12]],
            |a| {
                let x = a.tensor::<5>();
                layer(&c, a).forward(x)
            },
            |a| conv3d(a.tensor(), a.tensor(), Some(a.tensor()), options(&c)),
        );
    });
}

/// Hopper takes the weight's gradient of these from pairs of pixels, and from pairs of those.
#[test]
#[ignore = "requires CUDA with bf16 and cuDNN"]
fn few_channels_on_many_pixels() {
    let conv = |inputs, outputs, kernel: usize| {
        ConvConfig::new(inputs, outputs, kernel).with_padding(kernel / 2)
    };
    on_paths_where(Target::is_cudnn_bf16, |target| {
        check_2d(target, &conv(16, 8, 5), [3, 475, 484]);
        let c = conv(32, 32, 3);
        compare_convolution(
            target,
            "conv3d, twice",
            &[&[2, 32, 33, 35, 34], &[32, 32, 3, 3, 3], &[32]],
            |a| {
                let (x, conv) = (a.tensor::<5>(), layer(&c, a));
                conv.forward(conv.forward(x))
            },
            |a| {
                let (x, w, b) = (a.tensor(), a.tensor::<5>(), a.tensor::<1>());
                let once = |x| conv3d(x, w.clone(), Some(b.clone()), options(&c));
                once(once(x))
            },
        );
    });
}

/// The second reader adds to the first one's gradient as it writes.
#[test]
fn an_input_and_a_weight_that_are_read_twice() {
    on_each_path(|target| {
        for (kernel, stride) in [(1, 1), (3, 1), (1, 2)] {
            let c = ConvConfig::new(8, 8, kernel)
                .with_stride(stride)
                .with_padding(kernel / 2);
            let twice = |x: Tensor<4>, conv: &dyn Fn(Tensor<4>) -> Tensor<4>| {
                let y = conv(x);
                Tensor::cat(vec![conv(y.clone()), conv(y)], 0)
            };
            compare_convolution(
                target,
                "shared",
                &[&[3, 8, 43, 32], &[8, 8, kernel, kernel], &[8]],
                |a| {
                    let (x, conv) = (a.tensor(), layer(&c, a));
                    twice(x, &|x| conv.forward(x))
                },
                |a| {
                    let (x, w, b) = (a.tensor(), a.tensor(), a.tensor());
                    twice(x, &|x| conv2d(x, w.clone(), Some(b.clone()), options(&c)))
                },
            );
        }
    });
}

#[test]
fn depthwise_convolutions() {
    on_each_path(|target| {
        for (kernel, stride, channels) in [
            (3, 1, 24),
            (3, 2, 7),
            (5, 1, 6),
            (5, 2, 40),
            (7, 1, 132),
            (7, 2, 3),
        ] {
            let c = ConvConfig::new(channels, channels, kernel)
                .with_groups(channels)
                .with_stride(stride)
                .with_padding(kernel / 2);
            check_2d(target, &c, [3, 13, 10]);
            // Narrower than the kernel, and read twice so that the gradients accumulate.
            compare_convolution(
                target,
                &format!("without bias {:?}", options::<2>(&c)),
                &[&[2, channels, 9, 2], &[channels, 1, kernel, kernel]],
                |a| {
                    let (x, mut conv) = (a.tensor::<4>(), c.init(&target.device));
                    conv.weight = a.param();
                    smolder_layers::add(conv.forward(x.clone()), conv.forward(x))
                },
                |a| conv2d(a.tensor(), a.tensor(), None, options(&c)) * 2.0,
            );
        }
    });
}

#[test]
fn patches() {
    on_each_path(|target| {
        for (inputs, outputs, kernel, size) in [
            (3, 40, 16, [2, 32, 48]),
            (3, 13, 4, [3, 14, 9]),
            (24, 48, 2, [2, 7, 10]),
        ] {
            check_2d(
                target,
                &ConvConfig::new(inputs, outputs, kernel).with_stride(kernel),
                size,
            );
        }
    });
}

#[test]
fn an_input_in_two_pieces() {
    on_each_path(|target| {
        for (first, second) in [(16, 8), (3, 6)] {
            let c = ConvConfig::new(first + second, 12, 3).with_padding(1);
            compare_convolution(
                target,
                "joined",
                &[
                    &[2, first, 7, 9],
                    &[2, second, 7, 9],
                    &[12, first + second, 3, 3],
                    &[12],
                ],
                |a| {
                    let (first, second) = (a.tensor::<4>(), a.tensor());
                    layer(&c, a).forward_joined(first, second)
                },
                |a| {
                    let x = Tensor::cat(vec![a.tensor(), a.tensor()], 1);
                    conv2d(x, a.tensor(), Some(a.tensor()), options(&c))
                },
            );
        }
    });
}

fn transposed<const D: usize>(c: &ConvTransposeConfig, a: &mut Arguments) -> Tensor<D> {
    let x = a.tensor();
    let mut conv: ConvTranspose<D> = c.init(&x.device());
    (conv.weight, conv.bias) = (a.param(), Some(a.param()));
    conv.forward(x)
}

fn transposed_options<const N: usize>(c: &ConvTransposeConfig) -> ConvTransposeOptions<N> {
    ConvTransposeOptions::new([c.stride; N], [c.padding; N], [0; N], [1; N], 1)
}

#[test]
fn transposed_convolutions() {
    on_each_path(|target| {
        for (inputs, outputs, kernel, stride, padding) in [
            (16, 8, 2, 2, 0),
            (5, 3, 4, 2, 1),
            (8, 12, 3, 1, 1),
            (8, 8, 2, 3, 0),
        ] {
            let c = ConvTransposeConfig::new(inputs, outputs, kernel, stride).with_padding(padding);
            compare_convolution(
                target,
                &format!("{:?}", transposed_options::<2>(&c)),
                &[
                    &[2, inputs, 5, 7],
                    &[inputs, outputs, kernel, kernel],
                    &[outputs],
                ],
                |a| transposed(&c, a),
                |a| {
                    conv_transpose2d(
                        a.tensor(),
                        a.tensor(),
                        Some(a.tensor()),
                        transposed_options(&c),
                    )
                },
            );
        }
    });
}

#[test]
fn strides_may_differ_between_axes() {
    on_each_path(|target| {
        for (strides, kernel) in [([1, 2, 2], 3), ([2, 1, 2], 1), ([2, 2, 1], 3)] {
            let config = ConvConfig::new(8, 16, kernel)
                .with_padding(kernel / 2)
                .with_strides(Some(strides.to_vec()));
            let options = ConvOptions::new(strides, [kernel / 2; 3], [1; 3], 1);
            compare_convolution(
                target,
                &format!("conv3d with strides {strides:?}"),
                &[&[2, 8, 5, 8, 7], &[16, 8, kernel, kernel, kernel], &[16]],
                |a| {
                    let x = a.tensor::<5>();
                    layer(&config, a).forward(x)
                },
                |a| conv3d(a.tensor(), a.tensor(), Some(a.tensor()), options.clone()),
            );
            let config = ConvTransposeConfig::new(16, 8, 2, 2)
                .with_kernels(Some(strides.to_vec()))
                .with_strides(Some(strides.to_vec()));
            let options = ConvTransposeOptions::new(strides, [0; 3], [0; 3], [1; 3], 1);
            compare_convolution(
                target,
                &format!("conv_transpose3d with strides {strides:?}"),
                &[&[2, 16, 3, 4, 5], &[&[16, 8][..], &strides].concat(), &[8]],
                |a| transposed(&config, a),
                |a| conv_transpose3d(a.tensor(), a.tensor(), Some(a.tensor()), options.clone()),
            );
        }
    });
}

#[test]
fn transposed_volumes() {
    on_each_path(|target| {
        for (inputs, outputs, kernel, padding) in [(16, 8, 2, 0), (3, 5, 3, 1)] {
            let c = ConvTransposeConfig::new(inputs, outputs, kernel, 2).with_padding(padding);
            compare_convolution(
                target,
                &format!("{:?}", transposed_options::<3>(&c)),
                &[
                    &[2, inputs, 3, 4, 5],
                    &[inputs, outputs, kernel, kernel, kernel],
                    &[outputs],
                ],
                |a| transposed(&c, a),
                |a| {
                    conv_transpose3d(
                        a.tensor(),
                        a.tensor(),
                        Some(a.tensor()),
                        transposed_options(&c),
                    )
                },
            );
        }
    });
}
