use burn::tensor::{Device, Tensor, TensorData, activation::softmax};
use smolder_layers::backend::{Var, differentiate, place};
use smolder_layers::{KeyValueCache, attention};

use super::{assert_matches_reference, compare_on, exact_noise, tolerance};
use crate::support::{on_each_path, values};

fn plain(qkv: Tensor<3>, heads: usize, causal: bool) -> Tensor<3> {
    let [batch, tokens, row] = qkv.dims();
    let (width, size) = (row / 3, row / 3 / heads);
    let [q, k, v] = [0, 1, 2].map(|part| {
        let part = qkv.clone().narrow(2, part * width, width);
        part.reshape([batch, tokens, heads, size]).swap_dims(1, 2)
    });
    let hidden = |at| causal && at % tokens > at / tokens;
    let mask = (0..tokens * tokens).map(|at| if hidden(at) { -1e9f32 } else { 0.0 });
    let mask = TensorData::new(mask.collect(), [1, 1, tokens, tokens]);
    let scores =
        q.matmul(k.transpose()) / (size as f32).sqrt() + Tensor::from_data(mask, &qkv.device());
    softmax(scores, 3)
        .matmul(v)
        .swap_dims(1, 2)
        .reshape([batch, tokens, width])
}

#[test]
fn self_attention() {
    on_each_path(|target| {
        for (batch, tokens, heads, size) in [
            (1, 197, 2, 64),
            (2, 1, 2, 64),
            (2, 70, 3, 64),
            (2, 70, 3, 13),
            (1, 33, 1, 32),
            (1, 40, 2, 48),
            (1, 21, 1, 96),
            (1, 65, 2, 128),
        ] {
            for causal in [false, true] {
                compare_on(
                    target,
                    &format!("attention, {heads} heads, causal {causal}"),
                    &[&[batch, tokens, 3 * heads * size]],
                    // Smaller scores would weigh all tokens nearly alike.
                    |_, value| 2.0 * value,
                    |a| attention(a.tensor(), heads, causal),
                    |a| plain(a.tensor(), heads, causal),
                );
            }
        }
    });
}

/// A key that only pads a tile has a score of zero, which here would outweigh all that are real.
#[test]
fn scores_far_below_zero_give_finite_gradients() {
    on_each_path(|target| {
        let (tokens, row) = (70, 3 * 3 * 64);
        let value = |at: usize| [4.0f32, -4.0, (at / row) as f32 / 64.0][at % row / (row / 3)];
        let qkv = TensorData::new((0..2 * tokens * row).map(value).collect(), [2, tokens, row]);
        let data = [qkv, TensorData::ones::<f32, _>([2, tokens, row / 3])];
        let data = data.map(|data| data.convert_dtype(target.dtype()));
        let [qkv, ones] = place(&target.device, data.to_vec())
            .unwrap()
            .try_into()
            .unwrap();
        let qkv = Var::leaf(qkv, &target.device, true);
        let out = attention(qkv.clone().into_tensor(), 3, false);
        let gradient = values(
            differentiate(vec![(out.into(), ones)], &[qkv])
                .remove(0)
                .unwrap(),
        );
        assert!(
            gradient.iter().all(|value| value.is_finite()),
            "{}",
            target.name
        );
        // All keys weigh alike.
        let of_values = gradient.chunks(row).flat_map(|token| &token[2 * row / 3..]);
        let of_values: Vec<_> = of_values.copied().collect();
        assert_matches_reference(
            &of_values,
            &vec![1.0; of_values.len()],
            tolerance(target).max(1e-4),
            &target.name,
        );
    });
}

#[test]
fn a_cache_gives_what_the_whole_sequence_does() {
    on_each_path(|target| {
        for (heads, size) in [(2, 64), (3, 13)] {
            let qkv = exact_noise("qkv", &[2, 110, 3 * heads * size]);
            let qkv = Tensor::<3>::from_data(qkv, &Device::flex()) * 2.0;
            let (want, mut cache) = (plain(qkv.clone(), heads, true), KeyValueCache::default());
            for length in [63, 1, 1, 45] {
                let start = cache.tokens();
                let new = qkv
                    .clone()
                    .narrow(1, start, length)
                    .into_data()
                    .convert_dtype(target.dtype());
                let new = place(&target.device, vec![new]).unwrap().remove(0);
                assert_matches_reference(
                    &values(cache.attend(new.into_tensor(), heads)),
                    &values(want.clone().narrow(1, start, length)),
                    tolerance(target),
                    &format!("from token {start}, head size {size}, on {}", target.name),
                );
                assert_eq!(cache.tokens(), start + length);
            }
        }
    });
}
