//! ResNet (He et al., 2016) with the stride in the 3 × 3 convolution, and its kin: ResNeXt (Xie et
//! al., 2017), Wide ResNet (Zagoruyko and Komodakis, 2016) and SE-ResNet (Hu et al., 2018).

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_layers::Activation::{Identity, Relu, Sigmoid};
use smolder_layers::{
    BatchNorm, BatchNormConfig, Conv2d, Linear, LinearConfig, global_avg_pool, max_pool,
    squeeze_excite,
};
use smolder_training::checkpoint;

use super::{Model, conv, dense, norm};
use crate::{Entry, Sizes, preprocessing::Recipe};

/// The inside of a residual block.
#[derive(Clone, Copy)]
enum Kind {
    Basic,
    /// `groups` × `width` channels in the middle of the first stage's blocks.
    Bottleneck {
        groups: usize,
        width: usize,
        excite: bool,
    },
}

const fn bottleneck(groups: usize, width: usize, excite: bool) -> Kind {
    Kind::Bottleneck {
        groups,
        width,
        excite,
    }
}

const PLAIN: Kind = bottleneck(1, 64, false);
const LAYERS_50: [usize; 4] = [3, 4, 6, 3];
const LAYERS_101: [usize; 4] = [3, 4, 23, 3];

macro_rules! row {
    ($repository:literal, $kind:expr, $depths:expr, $recipe:expr) => {
        Entry::imagenet($repository, "fc", |sizes, device| {
            build($kind, $depths, sizes, device)
        })
        .recipe($recipe)
    };
}

#[rustfmt::skip]
pub(super) const TABLE: &[Entry] = &[
    row!("timm/resnet18.a1_in1k",            Kind::Basic,               [2, 2, 2, 2],  Recipe::bicubic(0.95)),
    row!("timm/resnet34.a1_in1k",            Kind::Basic,               LAYERS_50,     Recipe::bicubic(0.95)),
    row!("timm/resnet50.a1_in1k",            PLAIN,                     LAYERS_50,     Recipe::bicubic(0.95)),
    row!("timm/resnet101.a1h_in1k",          PLAIN,                     LAYERS_101,    Recipe::bicubic(0.95)),
    row!("timm/resnet152.a1h_in1k",          PLAIN,                     [3, 8, 36, 3], Recipe::bicubic(0.95)),
    row!("timm/resnext50_32x4d.a1h_in1k",    bottleneck(32, 4, false),  LAYERS_50,     Recipe::bicubic(0.95)),
    row!("timm/resnext101_32x8d.tv_in1k",    bottleneck(32, 8, false),  LAYERS_101,    Recipe::TORCHVISION),
    row!("timm/wide_resnet50_2.racm_in1k",   bottleneck(1, 128, false), LAYERS_50,     Recipe::bicubic(0.875)),
    row!("timm/wide_resnet101_2.tv_in1k",    bottleneck(1, 128, false), LAYERS_101,    Recipe::TORCHVISION),
    row!("timm/seresnet50.a1_in1k",          bottleneck(1, 64, true),   LAYERS_50,     Recipe::bicubic(0.95)),
    row!("timm/seresnext50_32x4d.racm_in1k", bottleneck(32, 4, true),   LAYERS_50,     Recipe::bicubic(0.875)),
];

/// A residual network. Its checkpointed blocks are the stem, then each residual block.
#[derive(Module, Debug)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    fc: Linear,
}

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    conv3: Option<Conv2d>,
    bn3: Option<BatchNorm>,
    se: Option<Excite>,
    downsample: Option<(Conv2d, BatchNorm)>,
}

#[derive(Module, Debug)]
struct Excite {
    fc1: Conv2d,
    fc2: Conv2d,
}

fn build(kind: Kind, depths: [usize; 4], sizes: Sizes, device: &Device) -> Model {
    let mut channels = 64;
    let [layer1, layer2, layer3, layer4] = [0, 1, 2, 3].map(|stage| {
        let stride = |index| if stage > 0 && index == 0 { 2 } else { 1 };
        let blocks = (0..depths[stage])
            .map(|index| block(kind, &mut channels, stage, stride(index), device));
        blocks.collect()
    });
    Model::from(ResNet {
        conv1: conv(sizes.channels, 64, 7, 2).init(device),
        bn1: norm(64, Relu, device),
        layer1,
        layer2,
        layer3,
        layer4,
        fc: LinearConfig::new(channels, sizes.classes).init(device),
    })
}

fn block(kind: Kind, channels: &mut usize, stage: usize, stride: usize, device: &Device) -> Block {
    let outputs = if let Kind::Basic = kind {
        64 << stage
    } else {
        256 << stage
    };
    let inputs = std::mem::replace(channels, outputs);
    // Each branch starts at zero.
    let last = |activation| {
        BatchNormConfig::new(outputs)
            .with_activation(activation)
            .with_gain(0.0)
            .init(device)
    };
    let downsample = (stride > 1 || inputs != outputs).then(|| {
        (
            conv(inputs, outputs, 1, stride).init(device),
            norm(outputs, Identity, device),
        )
    });
    let Kind::Bottleneck {
        groups,
        width,
        excite,
    } = kind
    else {
        return Block {
            conv1: conv(inputs, outputs, 3, stride).init(device),
            bn1: norm(outputs, Relu, device),
            conv2: conv(outputs, outputs, 3, 1).init(device),
            bn2: last(Relu),
            conv3: None,
            bn3: None,
            se: None,
            downsample,
        };
    };
    let middle = (groups * width) << stage;
    Block {
        conv1: conv(inputs, middle, 1, 1).init(device),
        bn1: norm(middle, Relu, device),
        conv2: conv(middle, middle, 3, stride)
            .with_groups(groups)
            .init(device),
        bn2: norm(middle, Relu, device),
        conv3: Some(conv(middle, outputs, 1, 1).init(device)),
        bn3: Some(last(if excite { Identity } else { Relu })),
        se: excite.then(|| Excite {
            fc1: dense(outputs, outputs / 16, Relu, device),
            fc2: dense(outputs / 16, outputs, Sigmoid, device),
        }),
        downsample,
    }
}

impl ResNet {
    pub(super) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.fc.forward(global_avg_pool(self.features(images)))
    }

    pub(super) fn features(&self, images: Tensor<4>) -> Tensor<4> {
        let stages = [&self.layer1, &self.layer2, &self.layer3, &self.layer4];
        let blocks = stages.into_iter().flatten();
        blocks.fold(stem(&self.conv1, &self.bn1, images), |x, block| {
            checkpoint(block, x, Block::forward)
        })
    }
}

pub(super) fn stem(conv: &Conv2d, norm: &BatchNorm, images: Tensor<4>) -> Tensor<4> {
    checkpoint(&(conv.clone(), norm.clone()), images, |(conv, norm), x| {
        max_pool(norm.forward(conv.forward(x)), 3, 2, 1)
    })
}

impl Block {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let y = self
            .conv2
            .forward(self.bn1.forward(self.conv1.forward(x.clone())));
        let (y, norm) = match (&self.conv3, &self.bn3) {
            (Some(conv3), Some(bn3)) => (conv3.forward(self.bn2.forward(y)), bn3),
            _ => (y, &self.bn2),
        };
        let shortcut = match &self.downsample {
            Some((conv, norm)) => norm.forward(conv.forward(x)),
            None => x,
        };
        match &self.se {
            Some(se) => squeeze_excite(norm.forward(y), [&se.fc1, &se.fc2], Some(shortcut), Relu),
            None => norm.forward_add(y, shortcut),
        }
    }
}
