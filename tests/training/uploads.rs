//! Large batches, which a CUDA card takes while it works on the one before.

use std::cell::Cell;

use burn::tensor::{Device, Tensor, TensorData};
use smolder_layers::{Conv2d, ConvConfig, Error::NotRepeatable, add};
use smolder_training::{Batch, Error, Segmentation, Step, StepConfig};

use super::{moved, sgd, state};
use crate::support::formula::{fill, integers, noise};
use crate::support::{Target, assert_close, on_devices_where};

const STEPS: usize = 6;

type Convs = [Conv2d; 4];

fn forward(convs: &Convs, x: Tensor<4>) -> Tensor<4> {
    convs.iter().fold(x, |x, conv| conv.forward(x))
}

fn model(width: usize) -> Convs {
    let conv = |[inputs, outputs]: [usize; 2]| ConvConfig::new(inputs, outputs, 1);
    let widths = [[1, width], [width; 2], [width; 2], [width, 2]];
    fill(widths.map(|widths| conv(widths).init(&Device::flex())))
}

/// A voxel's class follows its value, so a step that mixed two batches would have another loss.
fn batch(target: &Target, number: usize) -> Batch {
    // On CUDA each tensor is over a mebibyte, and no round size.
    let side = if target.is_cuda() { 517 } else { 21 };
    let classes = integers(&format!("classes {number}"), 2, side * side);
    let noise = noise(&format!("values {number}"), &[side * side]);
    let value = |(noise, &class): (f32, &u32)| noise + class as f32 * (number % 3 + 1) as f32;
    let values = noise.iter().zip(&classes).map(value).collect();
    vec![
        TensorData::new(values, [1, 1, side, side]),
        TensorData::new(classes, [1, side, side]).convert::<i32>(),
    ]
}

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn each_step_and_each_prediction_gets_its_own_batch() {
    let run = |target: &Target, replay| {
        let batches = Vec::from_iter((0..STEPS).map(|number| batch(target, number)));
        // The card must be slow enough for the host to get ahead of it.
        let model = || model(if target.is_cuda() { 256 } else { 2 });
        let config = StepConfig {
            replay,
            optimizer: sgd(),
            ..StepConfig::default()
        };
        let task = Segmentation::<_, 4, 3> { forward };
        let mut step = Step::new(model(), task, config, &target.device).unwrap();
        let (mut losses, mut logits) = (Vec::new(), Vec::<f32>::new());
        for _ in 0..2 {
            let queue = |batch: &Batch| step.train(batch.clone(), 0.002).unwrap();
            let queued: Vec<_> = batches.iter().map(queue).collect();
            losses.extend(queued.into_iter().map(|loss| loss.wait().unwrap()));
            let windows = batches.iter().map(|batch| Ok(batch[..1].to_vec()));
            let keep = |_: &_, outputs: Vec<TensorData>| {
                logits.extend(outputs[0].iter::<f32>());
                Ok::<_, Error>(())
            };
            step.infer(windows, keep).unwrap();
        }
        let weights = moved(&state(&step.model().unwrap()), &state(&model()));
        [losses, logits, weights]
    };
    on_devices_where(Target::is_gpu, |target| {
        for (got, want) in run(target, true).iter().zip(run(target, false)) {
            assert_close(got, &want, 1e-3, &target.name);
        }
    });
}

/// On CUDA, the second step calls the model twice: to run it, and to record it.
#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn a_step_that_does_not_repeat_itself_is_told_so_and_keeps_its_weights() {
    thread_local!(static CALLS_LEFT: Cell<usize> = const { Cell::new(usize::MAX) });
    let forward = |convs: &Convs, x| {
        let y = forward(convs, x);
        match CALLS_LEFT.replace(CALLS_LEFT.get().wrapping_sub(1)) {
            0 => add(y.clone(), y),
            _ => y,
        }
    };
    on_devices_where(Target::is_gpu, |target| {
        for calls in 0..2 {
            let (task, config) = (Segmentation::<_, 4, 3> { forward }, StepConfig::default());
            let mut step = Step::new(model(2), task, config, &target.device).unwrap();
            let mut train = |number| step.train(batch(target, number), 1e-3)?.wait().map(drop);
            train(0).unwrap();
            CALLS_LEFT.set(calls);
            std::assert_matches!(
                (1..3).try_for_each(train),
                Err(Error::Device(NotRepeatable))
            );
            let weights = state(&step.model().unwrap());
            assert!(weights.iter().all(|weight| weight.is_finite()));
        }
    });
}
