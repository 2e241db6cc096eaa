//! Host memory: lazy weights, the host's budget, and what a plan leaves to the loaders.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_datasets::MemoryLimit;
use smolder_layers::{Conv2d, ConvConfig, Linear, LinearConfig, flatten};
use smolder_training::{Budget, Error, Step, StepConfig};

use super::{Net, batch, task};
use crate::support::on_each_device;

const SIZE: usize = 16;

#[derive(Module, Debug)]
struct Lazy {
    conv: Conv2d,
    head: Linear,
}

impl Lazy {
    fn new() -> Self {
        Self {
            conv: ConvConfig::new(3, 64, 3)
                .with_padding(1)
                .init(&Device::flex()),
            head: LinearConfig::new(64 * SIZE * SIZE, 16).init(&Device::flex()),
        }
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.head.forward(flatten(self.conv.forward(images)))
    }
}

#[test]
fn weights_over_the_budget_are_planned_alike_but_never_initialized() {
    on_each_device(|target| {
        let (shapes, model) = ([task(Lazy::forward, SIZE).shapes(4)], Lazy::new());
        let create = |memory| {
            let config = StepConfig {
                memory,
                ..StepConfig::default()
            };
            Step::new(
                model.clone(),
                task(Lazy::forward, SIZE),
                config,
                &target.device,
            )
            .unwrap()
        };
        // The head's weight takes 1 MiB.
        let budget = Budget(1 << 19);
        let mut step = create(Some(budget));
        let (actual, _) = step.forecast(budget, &shapes, &shapes).unwrap();
        std::assert_matches!(step.plan(&shapes, &shapes), Err(Error::OverBudget { .. }));
        std::assert_matches!(step.model(), Err(Error::WeightsNotInitialized(_)));
        assert!(!model.head.weight.is_initialized());
        drop(step);

        let (expected, _) = create(None).forecast(budget, &shapes, &shapes).unwrap();
        assert!(model.head.weight.is_initialized());
        assert_eq!(
            [actual.weights, actual.optimizer, actual.activations],
            [expected.weights, expected.optimizer, expected.activations]
        );
    });
}

#[test]
fn the_host_budget_bounds_the_step_and_its_loaders() {
    on_each_device(|target| {
        let limit = MemoryLimit::default();
        let train = |host_memory| {
            let config = StepConfig {
                host_memory,
                loader_memory: Some(limit.clone()),
                ..StepConfig::default()
            };
            let model = Net::new(&Device::flex());
            let mut step = Step::new(model, task(Net::forward, SIZE), config, &target.device)?;
            step.train(batch(0, 4, SIZE), 1e-3)?.wait()?;
            Ok::<_, Error>(step.planned().unwrap().host)
        };
        let needed = train(Some(Budget(1 << 30))).unwrap();
        assert_eq!(
            limit.get().unwrap() >> 27,
            7,
            "1 GiB, less the step and the allocator's slack"
        );
        assert_eq!(train(Some(Budget(needed + 1600))).unwrap(), needed);
        assert_eq!(limit.get(), Some(1500));
        match train(Some(Budget(needed / 4))).unwrap_err() {
            Error::OverHostBudget { needed: actual, .. } => assert_eq!(actual.0, needed),
            Error::OverBudget {
                least, remedies, ..
            } if target.is_cpu() => {
                assert_eq!(remedies.host_memory, Some(least));
            }
            other => panic!("{other}"),
        }
    });
}

#[test]
fn flatten_gives_the_values_and_gradients_of_burns_own() {
    on_each_device(|target| {
        let device = target.device.clone().autodiff();
        let [actual, expected] = [flatten, |x: Tensor<4>| x.flatten(1, 3)].map(|flatten| {
            let input = Tensor::arange(0..120, &device)
                .float()
                .reshape([2, 3, 4, 5])
                .require_grad();
            let factors = Tensor::arange(0..120, &device).float().reshape([2, 60]);
            let rows = flatten(input.clone().permute([0, 3, 1, 2]));
            let gradients = (rows.clone() * factors).sum().backward();
            [
                rows.into_data(),
                input.grad(&gradients).unwrap().into_data(),
            ]
        });
        assert_eq!(actual, expected);
    });
}
