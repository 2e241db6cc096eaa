//! Lossless conversion of a batch to f32 and i32, the element types that every device has.

use burn::tensor::{DType, TensorData};

use crate::Error;
use crate::tasks::{Batch, Shapes};

fn select_dtype(dtype: DType) -> DType {
    if dtype.is_float() {
        DType::F32
    } else {
        DType::I32
    }
}

/// Returns the shapes that a batch of these `shapes` has after [`convert_batch`].
pub(super) fn convert_shapes(shapes: &Shapes) -> Shapes {
    let convert = |(shape, dtype): &(_, DType)| (Clone::clone(shape), select_dtype(*dtype));
    shapes.iter().map(convert).collect()
}

/// Converts float tensors to f32, and integer and boolean tensors to i32.
pub(super) fn convert_batch(batch: Batch) -> Result<Batch, Error> {
    let convert = |(index, data): (usize, TensorData)| {
        let dtype = data.dtype();
        convert_tensor(data).map_err(|cause| Error::BatchDType {
            index,
            dtype: dtype.name(),
            cause,
        })
    };
    batch.into_iter().enumerate().map(convert).collect()
}

fn convert_tensor(data: TensorData) -> Result<TensorData, String> {
    fn narrow<E: Copy + std::fmt::Display, N: burn::tensor::Element>(
        values: impl Iterator<Item = E>,
        data: &TensorData,
        convert: impl Fn(E) -> Option<N>,
    ) -> Result<TensorData, String> {
        let target = N::dtype().name();
        let convert =
            |value| convert(value).ok_or_else(|| format!("{value} is not exact in {target}"));
        let values = values.map(convert).collect::<Result<Vec<_>, _>>()?;
        Ok(TensorData::new(values, data.shape().clone()))
    }
    match data.dtype() {
        DType::F32 | DType::I32 => Ok(data),
        DType::QFloat(_) => Err("it is quantized".to_owned()),
        DType::U64 => narrow(data.iter::<u64>(), &data, |value| i32::try_from(value).ok()),
        dtype if dtype.is_float() => narrow(data.iter::<f64>(), &data, |value| {
            (value.is_nan() || f64::from(value as f32) == value).then_some(value as f32)
        }),
        _ => narrow(data.iter::<i64>(), &data, |value| i32::try_from(value).ok()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tasks::shapes_of;

    #[test]
    fn every_dtype_converts_to_the_same_values() {
        use DType::{BF16, F16, F64, I8, I16, I64, U8, U16, U32, U64};
        let (integers, floats) = (
            TensorData::from([0, 1, 100]),
            TensorData::from([-0.5f32, 96.0]),
        );
        let integer_cases = [I8, I16, I64, U8, U16, U32, U64].map(|dtype| (&integers, dtype));
        let float_cases = [BF16, F16, F64].map(|dtype| (&floats, dtype));
        for (expected, dtype) in integer_cases.into_iter().chain(float_cases) {
            let batch = vec![expected.clone().convert_dtype(dtype)];
            let shapes = convert_shapes(&shapes_of(&batch));
            let actual = convert_batch(batch).unwrap();
            assert_eq!(
                (shapes_of(&actual), &actual[0]),
                (shapes, expected),
                "{dtype:?}"
            );
        }
        let actual = convert_batch(vec![TensorData::from([true, false])]).unwrap();
        assert_eq!(actual, [TensorData::from([1, 0])]);
    }

    proptest! {
        #![proptest_config(crate::step::seeded())]

        #[test]
        fn a_conversion_is_exact_or_an_error(bits: i64, shift in 0..64u32) {
            let integer = bits >> shift;
            let convert = |data| convert_batch(vec![data]).ok().map(|mut batch| batch.remove(0));
            let expected = i32::try_from(integer).ok().map(|value| TensorData::from([value]));
            prop_assert_eq!(convert(TensorData::from([integer])), expected.clone());
            prop_assert_eq!(convert(TensorData::from([integer as u64])), expected.filter(|_| integer >= 0));
            let float = integer as f64;
            let is_exact = float.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
            let expected = is_exact.then(|| TensorData::from([float as f32]));
            prop_assert_eq!(convert(TensorData::from([float])), expected);
        }
    }
}
