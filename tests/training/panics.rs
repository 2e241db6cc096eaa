//! A kernel that CubeCL drops after a panic on the device's thread.

use std::hash::{Hash, Hasher};
use std::thread::{self, ThreadId};

use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use cubecl::prelude::*;
use smolder_layers::backend::Raw;
use smolder_training::{Step, StepConfig};
use smolder_zoo::GptConfig;

use super::{batch, task};
use crate::support::{Target, on_devices_where};

/// Panics where the device's thread looks its kernel up, which is just before it would compile it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Trap(ThreadId);

impl Hash for Trap {
    fn hash<H: Hasher>(&self, _: &mut H) {
        assert!(thread::current().id() == self.0, "no code for this kernel");
    }
}

#[cube(launch)]
fn lost_kernel(#[comptime] _trap: Trap) {}

fn sound(head: &Linear, images: Tensor<4>) -> Tensor<2> {
    head.forward(images.flatten(1, 3))
}

/// Launches a kernel that fails to compile, on the device of `tensor`.
fn launch_lost_kernel<const D: usize>(tensor: Tensor<D>) {
    if let Raw::Gpu(tensor) = tensor.detach().into() {
        let (grid, dim) = (CubeCount::new_single(), CubeDim::new_single());
        lost_kernel::launch(&tensor.client, grid, dim, Trap(thread::current().id()));
    }
}

fn broken(head: &Linear, images: Tensor<4>) -> Tensor<2> {
    launch_lost_kernel(images.clone());
    sound(head, images)
}

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn a_step_that_loses_a_kernel_fails_and_the_next_model_trains() {
    on_devices_where(Target::is_gpu, |target| {
        for replay in [true, false] {
            let [broken, sound] = [broken, sound].map(|forward| {
                let head = LinearConfig::new(3 * 8 * 8, 4).init(&Device::flex());
                let config = StepConfig {
                    replay,
                    ..StepConfig::default()
                };
                let mut step = Step::new(head, task(forward, 8), config, &target.device).unwrap();
                step.train(batch(0, 4, 8), 1e-2)?.wait()
            });
            let message = broken.unwrap_err().to_string();
            assert!(message.contains("no code for this kernel"), "{message}");
            assert!(sound.unwrap().is_finite());
        }
    });
}

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn generation_yields_an_error_after_a_kernel_fails_to_compile() {
    on_devices_where(Target::is_gpu, |target| {
        let model = GptConfig::new(8, 8, 1, 32, 1).init(&target.device);
        let tokens = model.try_generate(&[1], |_| {
            launch_lost_kernel(Tensor::<1>::zeros([1], &target.device));
            Some(2)
        });
        let tokens: Vec<_> = tokens.take(2).collect();
        assert_eq!(tokens[0].as_ref().unwrap(), &2);
        let message = tokens[1].as_ref().unwrap_err().to_string();
        assert!(message.contains("no code for this kernel"), "{message}");
    });
}
