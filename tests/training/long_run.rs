//! Memory does not creep.

use burn::tensor::Device;
use smolder_layers::memory::{live_bytes, reset_peak};
use smolder_training::{Algorithm, Error, OptimizerConfig, Recompute, RunFolder, Step, StepConfig};

use super::{Net, batch, task};
use crate::support::on_each_device;

#[test]
fn five_thousand_steps_with_evaluations_and_saves_hold_what_fifty_do() {
    on_each_device(|target| {
        let steps = if target.is_software_gpu() { 250 } else { 5000 };
        for algorithm in [Algorithm::AdaBelief, Algorithm::Nesterov] {
            reset_peak(&target.device);
            let config = StepConfig {
                optimizer: OptimizerConfig::new().with_algorithm(algorithm),
                recompute: Recompute::from_iter(0..2),
                ..StepConfig::default()
            };
            let mut step = Step::new(
                Net::new(&Device::flex()),
                task(Net::forward, 4),
                config,
                &target.device,
            )
            .unwrap();
            let folder = tempfile::tempdir().unwrap();
            let mut run = RunFolder::create(folder.path(), &serde_json::json!({})).unwrap();
            let mut held = Vec::with_capacity(steps / 50);
            for number in 1..=steps {
                let samples = if number % 25 == 0 { 3 } else { 4 };
                step.train(batch(number % 7, samples, 4), 1e-4)
                    .unwrap()
                    .wait()
                    .unwrap();
                if number % 25 == 0 {
                    step.evaluate([4, 4, 4, 2].map(|n| Ok::<_, Error>(batch(0, n, 4))))
                        .unwrap();
                    run.save(&mut step, false).unwrap();
                }
                if number % 50 == 0 {
                    held.push([
                        step.peak_bytes(),
                        live_bytes(&target.device),
                        live_bytes(&Device::flex()),
                    ]);
                }
            }
            let (first, last) = (held[0], held[held.len() - 1]);
            let what = format!(
                "peak, device and host bytes {first:?} and {last:?} for {algorithm:?} on {}",
                target.name
            );
            println!("{what}");
            assert!(
                first
                    .iter()
                    .zip(last)
                    .all(|(first, last)| last <= first + first / 100),
                "{what}"
            );
        }
    });
}
