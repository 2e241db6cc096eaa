//! The pre-norm block that ViT and GPT share.

use burn::module::{Initializer, Module};
use burn::tensor::{Device, Tensor};
use smolder_layers::{
    Activation, Dropout, LayerNorm, LayerNormConfig, Linear, LinearConfig, Mlp, attention,
};

pub(crate) const NORMAL: Initializer = Initializer::Normal {
    mean: 0.0,
    std: 0.02,
};

pub(crate) struct BlockConfig {
    pub width: usize,
    pub heads: usize,
    pub causal: bool,
    pub activation: Activation,
    pub epsilon: f64,
    /// On each residual branch.
    pub dropout: f64,
    /// The deviation of the layers that end a branch.
    pub last_deviation: f64,
}

#[derive(Module, Debug)]
pub(crate) struct Block {
    norm1: LayerNorm,
    attn: Attention,
    norm2: LayerNorm,
    mlp: Mlp,
    dropout: Dropout,
    pub heads: usize,
    causal: bool,
}

#[derive(Module, Debug)]
struct Attention {
    qkv: Linear,
    proj: Linear,
}

impl BlockConfig {
    pub fn norm(&self, device: &Device) -> LayerNorm {
        LayerNormConfig::new(self.width)
            .with_epsilon(self.epsilon)
            .init(device)
    }

    pub fn init(&self, device: &Device) -> Block {
        let widen =
            |times| LinearConfig::new(self.width, times * self.width).with_initializer(NORMAL);
        let last = Initializer::Normal {
            mean: 0.0,
            std: self.last_deviation,
        };
        let narrow = |times| {
            LinearConfig::new(times * self.width, self.width).with_initializer(last.clone())
        };
        Block {
            norm1: self.norm(device),
            attn: Attention {
                qkv: widen(3).init(device),
                proj: narrow(1).init(device),
            },
            norm2: self.norm(device),
            mlp: Mlp {
                fc1: widen(4).with_activation(self.activation).init(device),
                fc2: narrow(4).init(device),
            },
            dropout: Dropout::new(self.dropout),
            heads: self.heads,
            causal: self.causal,
        }
    }
}

impl Block {
    pub fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        self.forward_with(x, |qkv| attention(qkv, self.heads, self.causal))
    }

    pub fn forward_with(
        &self,
        x: Tensor<3>,
        attend: impl FnOnce(Tensor<3>) -> Tensor<3>,
    ) -> Tensor<3> {
        let attended = attend(self.attn.qkv.forward(self.norm1.forward(x.clone())));
        let x = self.end_branch(&self.attn.proj, attended, x);
        let hidden = self.mlp.fc1.forward(self.norm2.forward(x.clone()));
        self.end_branch(&self.mlp.fc2, hidden, x)
    }

    fn end_branch(&self, last: &Linear, branch: Tensor<3>, x: Tensor<3>) -> Tensor<3> {
        match self.dropout.is_active(&x) {
            true => self.dropout.forward_add(last.forward(branch), x),
            false => last.forward_add(branch, x),
        }
    }
}
