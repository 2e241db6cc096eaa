use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};

use burn::tensor::Tensor;
use smolder_layers::backend::Op;
use smolder_layers::memory::{live_bytes, mib, peak_bytes, reset_peak};
use smolder_layers::{cross_entropy, global_avg_pool};
use smolder_training::{Error, Recompute, Step, StepConfig, checkpoint};

use super::{Net, Residual, WIDTH, batch, task};
use crate::support::formula::noise;
use crate::support::{Target, on_devices_where, on_each_device, on_each_path, scalar};

const SAMPLES: usize = 8;
const SIZE: usize = 32;
const ACTIVATION: f64 = (SAMPLES * WIDTH * SIZE * SIZE * 4) as f64;

/// Passes `x` on, and reports the live bytes when its gradient comes back.
fn probe(x: Tensor<4>, report: Sender<u64>) -> Tensor<4> {
    let (mut op, device) = (Op::new(), x.device());
    let (value, edge) = op.input(x);
    op.finish(value, move |gradient, gradients| {
        device.sync().unwrap();
        report.send(live_bytes(&device)).unwrap();
        gradients.give(&edge, gradient);
    })
}

/// The activations' worth of bytes, above the level before the step, that are live behind each
/// block in the backward pass, and then after the step.
fn profile(target: &Target, net: &Net, recompute: bool) -> Vec<f64> {
    let device = target.device.clone().autodiff();
    let images = Tensor::from_data(noise("x", &[SAMPLES, 3, SIZE, SIZE]), &device);
    let labels = Tensor::<1, _>::from_data([0; SAMPLES], &device);
    let (report, reports) = channel();
    device.sync().unwrap();
    let before = live_bytes(&device) as f64;

    let mut x = net.stem.forward(images.clone());
    for block in &net.blocks {
        x = if recompute {
            checkpoint(block, x, Residual::forward)
        } else {
            block.forward(x)
        };
        x = probe(x, report.clone());
    }
    let loss = cross_entropy(net.head.forward(global_avg_pool(x)), labels, 0.0);
    drop(loss.backward());
    assert!(scalar(loss).is_finite());
    report.send(live_bytes(&device)).unwrap();
    reports
        .try_iter()
        .map(|bytes| (bytes as f64 - before) / ACTIVATION)
        .collect()
}

#[test]
fn live_bytes_fall_in_the_backward_pass_and_return_after_every_step() {
    on_each_device(|target| {
        let net = Net::new(&target.device.clone().autodiff());
        // A kept block holds its input, its two convolutions' outputs and a gate. A recomputed one
        // holds its input.
        let gate = if target.is_cpu() { 0.25 } else { 0.0625 };
        for (recompute, block) in [(false, 3.0 + gate), (true, 1.0)] {
            profile(target, &net, recompute);
            for _ in 0..3 {
                let live = profile(target, &net, recompute);
                // On top of the blocks still to come, there are the gradient and the stem's input.
                let expected = [4.0, 3.0, 2.0, 1.0].map(|blocks| blocks * block + 1.25);
                assert_eq!(live.len(), expected.len() + 1);
                let close = live
                    .iter()
                    .zip(expected)
                    .all(|(live, expected)| (live - expected).abs() < 0.2);
                // Nothing may stay. On the CPU, the test harness's own frees can leave less.
                assert!(
                    close && (-0.2..0.03).contains(&live[4]),
                    "{live:?} for {expected:?} on {}",
                    target.name
                );
            }
        }
    });
}

fn trainer(
    target: &Target,
    recompute: Recompute,
) -> Step<Net, smolder_training::ImageClassification<Net>> {
    let config = StepConfig {
        precision: target.precision,
        recompute,
        ..StepConfig::default()
    };
    let net = Net::new(&burn::tensor::Device::flex());
    Step::new(net, task(Net::forward, SIZE), config, &target.device).unwrap()
}

#[test]
fn neither_a_short_batch_nor_evaluation_nor_time_raises_the_peak() {
    on_each_path(|target| {
        let mut step = trainer(target, Recompute::from_iter(0..2));
        let shapes = [SAMPLES, SAMPLES - 1, 2].map(|samples| step.task().shapes(samples));
        step.plan(&shapes, &shapes).unwrap();
        reset_peak(&target.device);
        let train = |step: &mut Step<_, _>, samples| {
            step.train(batch(0, samples, SIZE), 1e-3)
                .unwrap()
                .wait()
                .unwrap()
        };
        for _ in 0..3 {
            train(&mut step, SAMPLES);
        }
        let (peak, live) = (peak_bytes(&target.device), live_bytes(&target.device));
        for _ in 0..3 {
            train(&mut step, SAMPLES - 1);
            train(&mut step, 2);
            let batches = [SAMPLES, SAMPLES, SAMPLES, 2]
                .into_iter()
                .map(|n| Ok::<_, Error>(batch(1, n, SIZE)));
            assert_eq!(step.evaluate(batches).unwrap().samples, 3 * SAMPLES + 2);
            for _ in 0..3 {
                train(&mut step, SAMPLES);
            }
        }
        // The host's count also sees the test harness and the threads' own buffers.
        let slack = if target.is_cpu() { peak / 50 } else { 0 };
        assert!(
            peak_bytes(&target.device) <= peak + slack,
            "{} from {peak} on {}",
            peak_bytes(&target.device),
            target.name
        );
        assert!(
            live_bytes(&target.device) <= live + live / 50,
            "{}",
            target.name
        );
    });
}

#[test]
fn recomputing_lowers_the_peak() {
    on_each_device(|target| {
        let peak = |recompute| {
            let mut step = trainer(target, recompute);
            step.plan(&[step.task().shapes(SAMPLES)], &[]).unwrap();
            reset_peak(&target.device);
            step.train(batch(0, SAMPLES, SIZE), 1e-3)
                .unwrap()
                .wait()
                .unwrap();
            peak_bytes(&target.device) as f64
        };
        let saved = (peak(Recompute::none()) - peak(Recompute::All)) / ACTIVATION;
        assert!(saved > 4.0, "saved {saved} activations on {}", target.name);
    });
}

#[test]
#[ignore = "requires the buffer size limit of software Vulkan"]
fn a_tensor_past_the_adapters_limit_is_refused_outside_a_step_too() {
    // Software Vulkan binds 128 MiB.
    on_devices_where(Target::is_software_gpu, |target| {
        let widen = smolder_layers::LinearConfig::new(1, 1 << 13).init(&target.device);
        let rows = Tensor::<2>::from_data(noise("x", &[1 << 13, 1]), &target.device);
        let panic = catch_unwind(AssertUnwindSafe(|| widen.forward(rows))).unwrap_err();
        assert!(
            panic
                .downcast::<String>()
                .unwrap()
                .contains("256 MiB passes")
        );
    });
}

#[test]
#[ignore = "requires the buffer size limit of software Vulkan"]
fn a_weight_past_the_adapters_limit_is_not_blamed_on_the_batch() {
    on_devices_where(Target::is_software_gpu, |target| {
        for replay in [true, false] {
            let head = smolder_layers::LinearConfig::new(3 * 64 * 64, 2816);
            let head = head.init(&burn::tensor::Device::flex());
            let forward: fn(&smolder_layers::Linear, Tensor<4>) -> Tensor<2> =
                |head, images| head.forward(images.flatten(1, 3));
            let config = StepConfig {
                replay,
                ..StepConfig::default()
            };
            let mut step = Step::new(head, task(forward, 64), config, &target.device).unwrap();
            let refusal = step.train(batch(0, 2, 64), 1e-3).unwrap_err().to_string();
            assert!(refusal.contains("a weight of 132 MiB passes"), "{refusal}");
        }
    });
}

#[test]
#[cfg_attr(not(any(test_cpu, test_cuda)), ignore = "too slow on a software GPU")]
fn a_densenet_takes_memory_in_proportion_to_its_depth() {
    on_devices_where(Target::is_hardware, |target| {
        let peak = |name, samples| {
            let (entry, config) = (
                smolder_zoo::find(name).unwrap(),
                StepConfig {
                    recompute: Recompute::none(),
                    ..StepConfig::default()
                },
            );
            let model = entry
                .classifier(entry.sizes, &burn::tensor::Device::flex())
                .unwrap();
            let task = task(smolder_zoo::Classifier::forward, 128);
            let mut step = Step::new(model, task, config, &target.device).unwrap();
            step.plan(&[step.task().shapes(samples)], &[]).unwrap();
            reset_peak(&target.device);
            step.train(batch(0, samples, 128), 1e-3)
                .unwrap()
                .wait()
                .unwrap();
            mib(peak_bytes(&target.device))
        };
        let [shallow, deep] =
            ["densenet121", "densenet201"].map(|name| (peak(name, 8) - peak(name, 4)) / 4.0);
        // For each sample, the 40 more layers make 1.1 MiB and read 10 MiB, which they must not keep.
        println!(
            "{shallow:.1} and {deep:.1} MiB for a sample on {}",
            target.name
        );
        assert!(
            shallow > 5.0 && deep < shallow + 4.0,
            "{shallow} and {deep} on {}",
            target.name
        );
    });
}
