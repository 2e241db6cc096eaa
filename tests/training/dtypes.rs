//! The element types of a batch, and those that a device computes in.

use burn::tensor::{DType, Device, TensorData};
use smolder_layers::device::computes_in;
use smolder_training::{Batch, Error, Precision, Step, StepConfig};

use super::{Net, batch, task};
use crate::support::on_each_device;

const SIZE: usize = 6;

#[test]
fn a_batch_of_i64_trains_like_one_of_i32_unless_a_value_would_change() {
    on_each_device(|target| {
        let run = |batch: Batch| {
            let (model, task) = (Net::new(&Device::flex()), task(Net::forward, SIZE));
            let mut step = Step::new(model, task, StepConfig::default(), &target.device)?;
            let shapes = batch
                .iter()
                .map(|data| (data.shape().clone(), data.dtype()));
            step.plan(&[shapes.collect()], &[])?;
            let loss = step.train(batch.clone(), 1e-2)?.wait()?;
            Ok::<_, Error>((loss, step.evaluate([Ok::<_, Error>(batch)])?.loss()))
        };
        let widen = |data: TensorData| data.convert_dtype(DType::I64);
        let mut wide: Batch = batch(0, 2, SIZE).into_iter().map(widen).collect();
        assert_eq!(run(wide.clone()).unwrap(), run(batch(0, 2, SIZE)).unwrap());

        wide[1] = TensorData::from([0, 1i64 << 32]);
        assert_eq!(
            run(wide).unwrap_err().to_string(),
            "tensor 1 of the batch has dtype i64, and 4294967296 is not exact in i32: pass f32 or i32"
        );
    });
}

#[test]
fn a_step_accepts_exactly_the_precisions_that_the_device_computes_in() {
    on_each_device(|target| {
        assert!(target.is_cuda() || !computes_in(&target.device, DType::BF16));
        for (precision, dtype) in [(Precision::Bf16, DType::BF16), (Precision::F16, DType::F16)] {
            let config = StepConfig {
                precision,
                ..StepConfig::default()
            };
            let model = Net::new(&Device::flex());
            let step = Step::new(model, task(Net::forward, SIZE), config, &target.device);
            let is_refused = matches!(step, Err(Error::Precision(_)));
            assert_eq!(
                is_refused,
                !computes_in(&target.device, dtype),
                "{precision}"
            );
        }
    });
}
