//! The papers' tables: MobileNetV2 (Sandler et al., 2018), MobileNetV3 (Howard et al., 2019) and
//! EfficientNet (Tan and Le, 2019).

use smolder_layers::Activation::{self, HardSwish as HS, Relu as RE, Relu6, Silu};

use super::{Ending, Layout, Row};
use crate::{Entry, preprocessing::Recipe};

macro_rules! row {
    ($repository:literal, $layout:expr) => {
        Entry::imagenet($repository, "classifier", |sizes, device| {
            $layout.build(sizes, device)
        })
    };
}

#[rustfmt::skip]
pub(crate) const TABLE: &[Entry] = &[
    row!("timm/mobilenetv2_100.ra_in1k",             mobilenet_v2()),
    row!("timm/mobilenetv3_small_100.lamb_in1k",     mobilenet_v3(V3_SMALL, [576, 1024])),
    row!("timm/mobilenetv3_large_100.ra_in1k",       mobilenet_v3(V3_LARGE, [960, 1280])),
    row!("timm/efficientnet_b0.ra_in1k",             efficientnet(1.0, 1.0, 0.2)),
    row!("timm/efficientnet_b1.ra4_e3600_r240_in1k", efficientnet(1.0, 1.1, 0.2)).size(240).recipe(Recipe::SYMMETRIC),
    row!("timm/efficientnet_b2.ra_in1k",             efficientnet(1.1, 1.2, 0.3)).size(256),
    row!("timm/efficientnet_b3.ra2_in1k",            efficientnet(1.2, 1.4, 0.3)).size(288),
    row!("timm/efficientnet_b4.ra2_in1k",            efficientnet(1.4, 1.8, 0.4)).size(320),
];

/// Kernel, expanded channels, output channels, squeezed channels, activation and stride.
type Spec = (usize, usize, usize, usize, Activation, usize);

#[rustfmt::skip]
const V3_SMALL: &[&[Spec]] = &[
    &[(3,  16, 16,  8, RE, 2)],
    &[(3,  72, 24,  0, RE, 2), (3,  88, 24,   0, RE, 1)],
    &[(5,  96, 40, 24, HS, 2), (5, 240, 40,  64, HS, 1), (5, 240, 40,  64, HS, 1)],
    &[(5, 120, 48, 32, HS, 1), (5, 144, 48,  40, HS, 1)],
    &[(5, 288, 96, 72, HS, 2), (5, 576, 96, 144, HS, 1), (5, 576, 96, 144, HS, 1)],
];

#[rustfmt::skip]
const V3_LARGE: &[&[Spec]] = &[
    &[(3,  16,  16,   0, RE, 1)],
    &[(3,  64,  24,   0, RE, 2), (3,  72,  24,   0, RE, 1)],
    &[(5,  72,  40,  24, RE, 2), (5, 120,  40,  32, RE, 1), (5, 120,  40,  32, RE, 1)],
    &[(3, 240,  80,   0, HS, 2), (3, 200,  80,   0, HS, 1), (3, 184,  80,   0, HS, 1), (3, 184, 80, 0, HS, 1)],
    &[(3, 480, 112, 120, HS, 1), (3, 672, 112, 168, HS, 1)],
    &[(5, 672, 160, 168, HS, 2), (5, 960, 160, 240, HS, 1), (5, 960, 160, 240, HS, 1)],
];

/// Kernel, expansion, output channels, repeats and stride of each stage.
type Stages = [[usize; 5]; 7];

#[rustfmt::skip]
const V2: Stages = [
    [3, 1, 16, 1, 1], [3, 6, 24, 2, 2], [3, 6, 32, 3, 2], [3, 6, 64, 4, 2], [3, 6, 96, 3, 1], [3, 6, 160, 3, 2], [3, 6, 320, 1, 1],
];

#[rustfmt::skip]
const B0: Stages = [
    [3, 1, 16, 1, 1], [3, 6, 24, 2, 2], [5, 6, 40, 2, 2], [3, 6, 80, 3, 2], [5, 6, 112, 3, 1], [5, 6, 192, 4, 2], [3, 6, 320, 1, 1],
];

fn mobilenet_v3(stages: &[&[Spec]], [features, hidden]: [usize; 2]) -> Layout {
    let row = |&(kernel, expanded, outputs, squeezed, activation, stride): &Spec| Row {
        kernel,
        expanded,
        outputs,
        squeezed,
        activation,
        stride,
    };
    Layout {
        stem: 16,
        stages: stages
            .iter()
            .map(|stage| stage.iter().map(row).collect())
            .collect(),
        activation: HS,
        excitation: [RE, Activation::HardSigmoid],
        features,
        ending: Ending::AfterPool(hidden),
        dropout: 0.2,
        stochastic_depth: 0.0,
    }
}

fn mobilenet_v2() -> Layout {
    Layout {
        stochastic_depth: 0.0,
        ..scaled(V2, [1.0, 1.0], Relu6, false, 0.2)
    }
}

fn efficientnet(width: f64, depth: f64, dropout: f64) -> Layout {
    scaled(B0, [width, depth], Silu, true, dropout)
}

fn scaled(
    stages: Stages,
    [width, depth]: [f64; 2],
    activation: Activation,
    excite: bool,
    dropout: f64,
) -> Layout {
    // To the nearest multiple of eight that loses under a tenth.
    let widen = |channels: usize| {
        let exact = channels as f64 * width;
        let rounded = (exact / 8.0).round() * 8.0;
        (if rounded < 0.9 * exact {
            rounded + 8.0
        } else {
            rounded
        }) as usize
    };
    let mut channels = widen(32);
    let stages = stages.map(|[kernel, expansion, outputs, repeats, stride]| {
        let rows = (0..(repeats as f64 * depth).ceil() as usize).map(|index| {
            let inputs = std::mem::replace(&mut channels, widen(outputs));
            Row {
                kernel,
                expanded: inputs * expansion,
                outputs: channels,
                squeezed: if excite { inputs / 4 } else { 0 },
                activation,
                stride: if index == 0 { stride } else { 1 },
            }
        });
        rows.collect()
    });
    Layout {
        stem: widen(32),
        stages: stages.into(),
        activation,
        excitation: [activation, Activation::Sigmoid],
        features: widen(1280),
        ending: Ending::BeforePool,
        dropout,
        stochastic_depth: 0.2,
    }
}
