//! Whole models learn one batch by heart, in the device's own precision.

use burn::module::Module;
use burn::tensor::{Device, TensorData};
use smolder_layers::{Normalization, device::refusals};
use smolder_training::{
    Batch, ImageClassification, LanguageModelling, Segmentation, Step, StepConfig, Task,
};
use smolder_zoo::{Classifier, Gpt, Model, Sizes, UNet};

use crate::support::formula::{integers, noise};
use crate::support::{Target, on_paths_where};

const MOST_STEPS: usize = 600;
const WARM_UP: usize = 30;

fn learn<M: Module>(target: &Target, name: &str, model: M, task: impl Task<M>, batch: &Batch) {
    let config = StepConfig {
        precision: target.precision,
        ..StepConfig::default()
    };
    let mut step = Step::new(model, task, config, &target.device).unwrap();
    let mut losses = (1..=MOST_STEPS).map(|number| {
        let rate = 3e-4 * number.min(WARM_UP) as f64 / WARM_UP as f64;
        step.train(batch.clone(), rate).unwrap().wait().unwrap()
    });
    let (first, mut last) = (losses.next().unwrap(), f32::NAN);
    let learnt = losses.any(|loss| {
        last = loss;
        loss < first / 20.0
    });
    let report = format!(
        "{name} on {}: loss {first:.3} to {last:.3} in {} steps",
        target.name,
        step.steps()
    );
    println!("{report}");
    assert!(learnt, "{report}");
}

fn overfit(target: &Target, name: &str, samples: usize, size: usize) {
    let (entry, cpu) = (smolder_zoo::find(name).unwrap(), Device::flex());
    let sizes = Sizes {
        size,
        ..entry.sizes
    };
    let labels = |name, shape: &[usize]| {
        let labels = integers(name, sizes.classes, shape.iter().product());
        TensorData::new(labels, shape.to_vec()).convert::<i32>()
    };
    // The mask is where the first channel is bright.
    let scans = |sides: &[usize]| {
        let scans = noise("scans", &[&[samples, sizes.channels], sides].concat());
        let (values, area) = (
            scans.iter::<f32>().enumerate(),
            sides.iter().product::<usize>(),
        );
        let first = values.filter(|(index, _)| (index / area).is_multiple_of(sizes.channels));
        let mask = first.map(|(_, value)| i32::from(value > 0.0)).collect();
        vec![scans, TensorData::new(mask, [&[samples], sides].concat())]
    };
    cpu.seed(0);
    match entry.create(sizes, &cpu).unwrap() {
        Model::Classifier(model) => {
            let task = ImageClassification::new(
                Classifier::forward,
                size,
                entry.preprocessing(sizes).normalization,
            );
            let pixels = integers("pixels", 256, samples * task.sample_bytes());
            let pixels = Normalization::pack(pixels.iter().map(|&byte| byte as u8).collect());
            learn(
                target,
                name,
                model,
                task,
                &vec![pixels, labels("labels", &[samples])],
            );
        }
        Model::UNet2d(model) => {
            let task = Segmentation::<_, 4, 3> {
                forward: UNet::forward,
            };
            learn(target, name, model, task, &scans(&[size; 2]));
        }
        Model::UNet3d(model) => {
            let task = Segmentation::<_, 5, 4> {
                forward: UNet::forward,
            };
            learn(target, name, model, task, &scans(&[size; 3]));
        }
        Model::Gpt(model) => {
            let batch = vec![
                labels("tokens", &[samples, size]),
                labels("next", &[samples, size]),
            ];
            learn(
                target,
                name,
                model,
                LanguageModelling { loss: Gpt::loss },
                &batch,
            );
        }
    }
}

#[test]
#[cfg_attr(not(any(test_cpu, test_cuda)), ignore = "too slow on a software GPU")]
fn small_models() {
    on_paths_where(Target::is_hardware, |target| {
        overfit(target, "trafficnet", 8, 16);
        overfit(target, "gpt_nano", 2, 16);
        overfit(target, "unet2d", 2, 10);
    });
}

#[test]
#[ignore = "requires CUDA with bf16 and cuDNN"]
fn the_reference_workloads() {
    on_paths_where(Target::is_cudnn_bf16, |target| {
        overfit(target, "resnet50", 64, 224);
        overfit(target, "convnext_tiny", 64, 224);
        overfit(target, "mobilenetv3_large_100", 64, 224);
        overfit(target, "vit_base_patch16_224", 64, 224);
        overfit(target, "gpt2", 8, 1024);
        overfit(target, "unet3d", 2, 96);
        overfit(target, "trafficnet", 64, 32);
        assert_eq!(refusals(), [""; 0], "cuDNN and cuBLASLt take every problem");
    });
}
