use burn::module::Module;
use burn::nn::{self, Dropout, DropoutConfig};
use burn::tensor::{Device, Tensor, activation::tanh};
use smolder_training::checkpoint;

use super::{Residual, WIDTH, state};
use crate::support::formula::{each_tensor, fill, noise};
use crate::support::{alone, assert_close, on_each_device, values};

/// The output, the gradients of the input and of every parameter, then the module's state.
fn outcome<M: Module, const D: usize>(
    module: M,
    shape: [usize; D],
    forward: impl Fn(&M, Tensor<D>) -> Tensor<D>,
) -> [Vec<f32>; 3] {
    let device = &module.devices()[0];
    let x = Tensor::from_data(noise("x", &shape), device).require_grad();
    let y = forward(&module, x.clone());
    let weights = Tensor::from_data(noise("weights", &y.dims()), device);
    let found = (y.clone() * weights).sum().backward();
    let mut gradients = values(x.grad(&found).unwrap());
    let module = each_tensor(module, |_, tensor| {
        gradients.extend(
            tensor
                .into_tensor::<1>()
                .grad(&found)
                .map(values)
                .unwrap_or_default(),
        );
        None
    });
    [values(y), gradients, state(&module)]
}

fn assert_same(got: [Vec<f32>; 3], want: [Vec<f32>; 3], device: &str) {
    for ((got, want), part) in got.iter().zip(&want).zip(["output", "gradients", "state"]) {
        assert_close(got, want, 1e-5, &format!("{part} on {device}"));
    }
}

#[test]
fn a_block_of_smolders_layers_gives_the_same_gradients_and_statistics() {
    on_each_device(|target| {
        let block = || fill(Residual::new(&target.device.clone().autodiff()));
        let shape = [3, WIDTH, 5, 6];
        let once = |block: &Residual, x| checkpoint(block, x, Residual::forward);
        assert_same(
            outcome(block(), shape, |block, x| once(block, once(block, x))),
            outcome(block(), shape, |block, x| block.forward(block.forward(x))),
            &target.name,
        );
    });
}

#[derive(Module, Debug)]
struct Stock {
    linear: nn::Linear,
    norm: nn::BatchNorm,
    unused: nn::Linear,
}

impl Stock {
    fn new(device: &Device) -> Self {
        fill(Self {
            linear: nn::LinearConfig::new(6, 6).with_bias(false).init(device),
            norm: nn::BatchNormConfig::new(6).init(device),
            unused: nn::LinearConfig::new(6, 6).init(device),
        })
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        tanh(self.norm.forward(self.linear.forward(x)))
    }
}

#[test]
fn nested_stock_blocks_that_share_weights_move_their_statistics_once_for_each_call() {
    on_each_device(|target| {
        let autodiff = target.device.clone().autodiff();
        for device in [autodiff.clone(), autodiff.gradient_checkpointing()] {
            let nested = |module: &Stock, x: Tensor<2>| {
                let inner =
                    |module: &Stock, x| checkpoint(module, module.forward(x), Stock::forward);
                module.forward(checkpoint(module, x, inner))
            };
            let plain = |module: &Stock, x| module.forward(module.forward(module.forward(x)));
            assert_same(
                outcome(Stock::new(&device), [5, 6], nested),
                outcome(Stock::new(&device), [5, 6], plain),
                &target.name,
            );
        }
    });
}

#[test]
fn several_inputs_and_outputs_with_skips_and_dead_ends() {
    type Many = (Vec<Tensor<2>>, Option<Tensor<2>>);
    fn block(module: &Stock, (list, idle): Many) -> (Tensor<2>, Tensor<2>, Tensor<2>) {
        let sum = list
            .iter()
            .cloned()
            .reduce(|sum, term| sum * 0.5 + term)
            .unwrap();
        (module.forward(sum), list[0].clone(), idle.unwrap().exp())
    }
    let around = |x: Tensor<2>, block: &dyn Fn(Many) -> (Tensor<2>, Tensor<2>, Tensor<2>)| {
        let list: Vec<_> = (1..6).map(|n| (x.clone() * n).sin()).collect();
        let (y, passed, _dead_end) = block((list.clone(), Some(x.cos())));
        y * passed + list[4].clone()
    };
    on_each_device(|target| {
        let module = || Stock::new(&target.device.clone().autodiff());
        assert_same(
            outcome(module(), [5, 6], |m, x| {
                around(x, &|many| checkpoint(m, many, block))
            }),
            outcome(module(), [5, 6], |m, x| around(x, &|many| block(m, many))),
            &target.name,
        );
    });
}

#[test]
fn dropout_draws_the_same_mask_on_the_replay_and_a_new_one_in_each_step() {
    on_each_device(|target| {
        let device = target.device.clone().autodiff();
        let dropout = DropoutConfig::new(0.5).init();
        let step = || {
            let x = Tensor::<1>::ones([512], &device).require_grad();
            let nested = |d: &Dropout, x| d.forward(checkpoint(d, d.forward(x), Dropout::forward));
            let y = checkpoint(
                &dropout,
                checkpoint(&dropout, x.clone(), Dropout::forward),
                nested,
            );
            // The function is linear, so its gradient is its value at one: the product of the masks.
            assert_eq!(
                values(x.grad(&y.clone().sum().backward()).unwrap()),
                values(y.clone())
            );
            values(y)
        };
        device.seed(1);
        let masks = [step(), step(), step()];
        let kept = masks[0].iter().filter(|&&value| value > 0.0).count();
        assert!(
            (10..64).contains(&kept),
            "four independent masks keep a sixteenth, not {kept} of 512"
        );
        assert!(
            masks[0] != masks[1] && masks[1] != masks[2],
            "{}",
            target.name
        );
        device.seed(1);
        assert_eq!(step(), masks[0], "{}", target.name);
    });
}

#[test]
fn off_the_autodiff_device_it_is_a_plain_call() {
    alone(|| {
        let module = Stock::new(&Device::flex());
        let x = Tensor::<2>::from_data(noise("x", &[5, 6]), &Device::flex());
        let y = checkpoint(&module, x.clone(), Stock::forward);
        assert!(!y.is_autodiff());
        assert_eq!(values(y), values(module.forward(x)));
    });
}

#[test]
#[should_panic(expected = "pass it as an input")]
fn a_captured_tensor_is_refused_rather_than_deadlocked() {
    alone(|| {
        let x = Tensor::<1>::ones([2], &Device::flex().autodiff()).require_grad();
        let captured = x.clone() * 2.0;
        checkpoint(&DropoutConfig::new(0.0).init(), x, move |_, x| {
            x * captured.clone()
        });
    });
}
