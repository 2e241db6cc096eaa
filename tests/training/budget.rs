//! A budget is a ceiling, its forecast is close, and it changes no result.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_layers::global_avg_pool;
use smolder_layers::memory::{live_bytes, peak_bytes, reset_peak};
use smolder_training::{
    Budget, Error, ImageClassification, Recompute, Step, StepConfig, checkpoint,
};

use super::{Net, batch, state, task};
use crate::support::{Target, assert_close, on_devices_where, on_each_device};

const SAMPLES: usize = 8;
const SIZE: usize = 20;
const AMPLE: Budget = Budget(1 << 40);

type Forward = fn(&Net, Tensor<4>) -> Tensor<2>;

fn with_stock_operations(net: &Net, images: Tensor<4>) -> Tensor<2> {
    let run = |x, block| {
        checkpoint(block, x, |block: &super::Residual, x: Tensor<4>| {
            block.forward(x.tanh()) * 0.5
        })
    };
    let features = net.blocks.iter().fold(net.stem.forward(images), run);
    net.head.forward(global_avg_pool(features))
}

fn step(
    target: &Target,
    forward: Forward,
    memory: Option<Budget>,
) -> Step<Net, ImageClassification<Net>> {
    reset_peak(&target.device);
    let config = StepConfig {
        memory,
        ..StepConfig::default()
    };
    Step::new(
        Net::new(&Device::flex()),
        task(forward, SIZE),
        config,
        &target.device,
    )
    .unwrap()
}

#[test]
fn a_run_stays_inside_each_budget_and_gives_the_same_losses() {
    on_each_device(|target| {
        for forward in [Net::forward, with_stock_operations] {
            let shapes = [SAMPLES, 3].map(|samples| task(forward, SIZE).shapes(samples));
            let (ample, Budget(least)) = step(target, forward, None)
                .forecast(AMPLE, &shapes, &shapes)
                .unwrap();
            assert_eq!((&ample.recompute, ample.blocks), (&Recompute::none(), 4));
            let mut first_losses = None;
            for budget in [ample.peak(), ample.peak().midpoint(least), least] {
                let mut step = step(target, forward, Some(Budget(budget)));
                let (plan, _) = step.forecast(Budget(budget), &shapes, &shapes).unwrap();
                step.plan(&shapes, &shapes).unwrap();
                let mut losses = Vec::new();
                for (number, samples) in [SAMPLES, SAMPLES, SAMPLES, 3, SAMPLES, SAMPLES]
                    .into_iter()
                    .enumerate()
                {
                    losses.push(
                        step.train(batch(number, samples, SIZE), 1e-4)
                            .unwrap()
                            .wait()
                            .unwrap(),
                    );
                    if samples < SAMPLES {
                        step.evaluate(
                            [SAMPLES, SAMPLES, 3].map(|n| Ok::<_, Error>(batch(0, n, SIZE))),
                        )
                        .unwrap();
                    }
                }
                let peak = step.peak_bytes();
                let what = format!("{peak} in {budget} for {plan:?} on {}", target.name);
                println!("{what}");
                assert!(peak <= budget && plan.peak() <= peak + peak / 20, "{what}");
                assert_eq!(
                    *step.recompute() == Recompute::none(),
                    budget == ample.peak(),
                    "{what}"
                );
                assert_close(
                    &losses,
                    first_losses.get_or_insert(losses.clone()),
                    1e-5,
                    &what,
                );
            }
        }
    });
}

#[test]
fn what_does_not_fit_is_refused_before_it_changes_anything() {
    on_each_device(|target| {
        let train =
            |step: &mut Step<_, _>, samples| step.train(batch(0, samples, SIZE), 1e-3).map(drop);
        // Earlier tests may leave a page of the pool on the device.
        reset_peak(&target.device);
        let before = peak_bytes(&target.device);
        let refusal = train(
            &mut step(target, Net::forward, Some(Budget(20_000))),
            SAMPLES,
        )
        .unwrap_err();
        let Error::OverBudget {
            least, remedies, ..
        } = refusal
        else {
            panic!("{refusal}")
        };
        assert!(
            remedies.batch_size.is_none() && !remedies.compact_state,
            "{remedies:?}"
        );
        assert!(
            target.is_cpu() || peak_bytes(&target.device) < before + 20_000,
            "the weights were placed"
        );

        let mut step = step(target, Net::forward, Some(least));
        let shapes = |samples| task(Net::forward, SIZE).shapes(samples);
        for guess in [1, SAMPLES, 100] {
            assert_eq!(
                step.largest_batch(least, &shapes(guess), 200).unwrap(),
                SAMPLES
            );
        }
        assert_eq!(
            state(&step.model().unwrap()),
            state(&Net::new(&Device::flex()).valid())
        );
        train(&mut step, SAMPLES).unwrap();
        let refusal = train(&mut step, SAMPLES + 1).unwrap_err().to_string();
        assert!(
            refusal.contains("the largest batch that fits is 8"),
            "{refusal}"
        );
        let refusal = step
            .evaluate([Ok::<_, Error>(batch(0, 20 * SAMPLES, SIZE))])
            .unwrap_err();
        std::assert_matches!(refusal, Error::OverBudget { .. });
        train(&mut step, SAMPLES - 1).unwrap();
        assert!(step.steps() == 2 && step.peak_bytes() <= least.0);
    });
}

#[test]
#[cfg_attr(not(test_cpu), ignore = "requires cpu in SMOLDER_TEST_DEVICES")]
fn planning_stock_layers_on_the_cpu_takes_no_more_than_the_budget() {
    on_devices_where(Target::is_cpu, |target| {
        let (budget, shapes) = (Budget(8 << 20), [task(Net::forward, SIZE).shapes(2000)]);
        let mut step = step(target, with_stock_operations, Some(budget));
        let before = live_bytes(&target.device);
        let (plan, least) = step.forecast(budget, &shapes, &shapes).unwrap();
        assert!(!plan.fits && least.0 > 20 * budget.0, "{plan:?}");
        assert!(peak_bytes(&target.device) < before + budget.0);
    });
}

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn more_samples_than_a_grid_holds_are_refused_and_bound_the_largest_batch() {
    on_devices_where(Target::is_gpu, |target| {
        let (model, task) = (Net::new(&Device::flex()), task(Net::forward, 2));
        let shapes = [task.shapes(65_536)];
        let mut step = Step::new(model, task, StepConfig::default(), &target.device).unwrap();
        let refusal = step.plan(&shapes, &[]).unwrap_err().to_string();
        assert!(refusal.contains("65535 samples"), "{refusal}");
        assert_eq!(
            step.largest_batch(AMPLE, &shapes[0], 65_540).unwrap(),
            65_535
        );
    });
}
