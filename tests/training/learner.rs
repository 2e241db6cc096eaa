//! Smolder's layers, checkpoints and optimisers under burn-train's own loop.

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::tensor::{Device, Int, Tensor};
use burn_train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use smolder_layers::cross_entropy;
use smolder_training::{Algorithm, OptimizerConfig};

use super::Net;
use crate::support::{alone, formula::noise, scalar};

type Batch = (Tensor<4>, Tensor<1, Int>);

/// Noise whose brightness is its class.
struct Brightness;

impl Batcher<i32, Batch> for Brightness {
    fn batch(&self, classes: Vec<i32>, device: &Device) -> Batch {
        let labels = Tensor::<1, Int>::from_data(&classes[..], device);
        let noise = Tensor::<4>::from_data(noise("x", &[classes.len(), 3, 4, 4]), device);
        (
            noise / 4.0 + labels.clone().float().reshape([-1, 1, 1, 1]) - 1.5,
            labels,
        )
    }
}

impl InferenceStep for Net {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, (images, labels): Batch) -> ClassificationOutput {
        let logits = self.forward(images);
        ClassificationOutput::new(
            cross_entropy(logits.clone(), labels.clone(), 0.0),
            logits,
            labels,
        )
    }
}

impl TrainStep for Net {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

#[test]
fn each_optimiser_trains_under_the_learner() {
    use Algorithm::{AdaBelief, AdaBeliefNesterov, AdamW, Nesterov};
    alone(|| {
        for algorithm in [AdaBelief, AdaBeliefNesterov, Nesterov, AdamW] {
            let (device, folder) = (Device::flex(), tempfile::tempdir().unwrap());
            let loader = |count| {
                let classes = InMemDataset::new((0..count).map(|index| index % 4).collect());
                DataLoaderBuilder::new(Brightness)
                    .batch_size(8)
                    .set_device(device.clone())
                    .build(classes)
            };
            let optimizer = OptimizerConfig::new().with_algorithm(algorithm).init();
            let learner = Learner::new(Net::new(&device.clone().autodiff()), optimizer, 0.01);
            let training = SupervisedTraining::new(folder.path(), loader(800), loader(8));
            let model = training.with_application_logger(None).launch(learner).model;
            let output =
                InferenceStep::step(&model.valid(), Brightness.batch(vec![0, 1, 2, 3], &device));
            let loss = scalar(output.loss);
            assert!(loss < 0.2, "{algorithm:?} ends at a loss of {loss}");
        }
    });
}
