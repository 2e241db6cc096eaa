//! What changes from step to step inside one graph: dropout's key, and the f16 loss scale.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_layers::{Dropout, global_avg_pool};
use smolder_training::{Precision, Recompute, Step, StepConfig, checkpoint};

use super::{Net, batch, state, task};
use crate::support::{Target, assert_close, on_each_device, on_paths_where};

#[derive(Module, Debug)]
struct Dropping {
    net: Net,
    dropout: Dropout,
}

impl Dropping {
    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let block = |model: &Self, x| model.dropout.forward(model.net.blocks[0].forward(x));
        let features = checkpoint(self, self.net.stem.forward(images), block);
        self.net
            .head
            .forward(self.dropout.forward(global_avg_pool(features)))
    }
}

#[test]
fn keyed_dropout_follows_the_step_and_the_seed_but_not_the_device_or_the_plan() {
    let losses = |device: &Device, recompute, seed, rate| {
        let model = Dropping {
            net: Net::new(&Device::flex()),
            dropout: Dropout::new(0.5),
        };
        let config = StepConfig {
            recompute,
            seed,
            ..StepConfig::default()
        };
        let mut step = Step::new(model, task(Dropping::forward, 8), config, device).unwrap();
        let losses = [(); 6].map(|()| step.train(batch(0, 8, 8), rate).unwrap().wait().unwrap());
        (losses, step.has_graph())
    };
    on_each_device(|target| {
        let (still, has_graph) = losses(&target.device, Recompute::All, 1, 0.0);
        assert_eq!(has_graph, target.is_cuda());
        assert!(
            still.windows(2).all(|pair| pair[0] != pair[1]),
            "{still:?} on {}",
            target.name
        );
        assert_ne!(losses(&target.device, Recompute::All, 2, 0.0).0, still);
        let want = losses(&Device::flex(), Recompute::none(), 1, 1e-2).0;
        assert_close(
            &losses(&target.device, Recompute::All, 1, 1e-2).0,
            &want,
            1e-3,
            &target.name,
        );
    });
}

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn an_f16_step_that_overflows_is_skipped_until_the_scale_fits() {
    on_paths_where(Target::is_f16, |target| {
        // A large head multiplies the scaled gradient past what f16 holds.
        let mut net = Net::new(&Device::flex());
        net.head.weight = net.head.weight.map(|weight| weight * 200.0);
        let config = StepConfig {
            precision: Precision::F16,
            ..StepConfig::default()
        };
        let mut step =
            Step::new(net.clone(), task(Net::forward, 8), config, &target.device).unwrap();
        let moved = [(); 20].map(|()| {
            assert!(
                step.train(batch(0, 4, 8), 1e-3)
                    .unwrap()
                    .wait()
                    .unwrap()
                    .is_finite()
            );
            let model = step.model().unwrap();
            assert!(
                state(&model).iter().all(|value| value.is_finite()),
                "{}",
                target.name
            );
            state(&model.head) != state(&net.head)
        });
        assert!(!moved[0] && moved[19], "{moved:?} on {}", target.name);
    });
}
