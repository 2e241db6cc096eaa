//! Work of more cubes than one side of a grid takes, which leaves spare cubes in its last row.

use burn::tensor::{DType, TensorData};
use smolder_layers::attention;
use smolder_layers::backend::place;

use crate::support::{Target, assert_within, on_devices_where, on_each_path, values};

const CUBES: usize = 65_537;

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn each_element_of_a_long_tensor_is_reached() {
    on_devices_where(Target::is_gpu, |target| {
        // An odd count gives each element a thread.
        let numbers = || (0..CUBES as i32 * 256 - 1).map(|at| at % 8191);
        let data = TensorData::new(numbers().collect(), [CUBES * 256 - 1]);
        let got = values(place(&target.device, vec![data]).unwrap().remove(0));
        let want = numbers().map(|number| number as f32);
        assert!(got.into_iter().eq(want), "on {}", target.name);
    });
}

#[test]
fn each_of_many_heads_attends() {
    on_each_path(|target| {
        // Matrix units take no smaller head, and a software adapter is slow with one so large.
        let size = if target.is_cuda() { 16 } else { 1 };
        let number = |at: usize| (at % 61) as f32 / 64.0;
        let qkv: Vec<_> = (0..CUBES * 3 * size).map(number).collect();
        // A token that is alone gets its own value.
        let want = qkv.chunks(size).skip(2).step_by(3).flatten();
        let data = TensorData::new(qkv.clone(), [CUBES, 1, 3 * size]);
        let placed = place(&target.device, vec![data.convert_dtype(target.dtype())]);
        let got = attention(placed.unwrap().remove(0).into_tensor(), 1, false);
        let tolerance = if target.dtype() == DType::F32 {
            1e-5
        } else {
            1e-2
        };
        let want: Vec<_> = want.copied().collect();
        assert_within(&values(got), &want, tolerance, &target.name);
    });
}
