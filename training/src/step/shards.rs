//! Which rank holds a tensor, and how the others get it on the host.

use std::cmp::Reverse;

use burn::tensor::{DType, Shape, TensorData};
use smolder_layers::ranks::Ranks;

/// A rank for each tensor of these `sizes`. From the largest down, each goes to the rank that has
/// the least so far.
pub(super) fn owners(sizes: &[usize], ranks: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..sizes.len()).collect();
    order.sort_by_key(|&tensor| Reverse(sizes[tensor]));
    let (mut loads, mut owners) = (vec![0; ranks], vec![0; sizes.len()]);
    for tensor in order {
        owners[tensor] = (0..ranks).min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[owners[tensor]] += sizes[tensor];
    }
    owners
}

/// What rank `root` passes as its `own` tensor, of this shape and type.
pub(crate) fn receive(
    ranks: &Ranks,
    own: Option<&TensorData>,
    root: usize,
    (shape, dtype): (Shape, DType),
) -> TensorData {
    let own = own.map_or_else(Vec::new, |data| data.as_bytes().to_vec());
    TensorData::from_bytes_vec(ranks.broadcast(own, root), shape, dtype)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::step::seeded())]

        #[test]
        fn no_rank_would_gain_by_giving_a_tensor_to_another(
            sizes in prop::collection::vec(1..10_000usize, 0..60),
            ranks in 1..9usize,
        ) {
            let (owners, mut loads) = (owners(&sizes, ranks), vec![0; ranks]);
            owners.iter().zip(&sizes).for_each(|(&owner, size)| loads[owner] += size);
            let least = loads.iter().min().unwrap();
            for (&owner, size) in owners.iter().zip(&sizes) {
                prop_assert!(loads[owner] <= least + size, "{loads:?}");
            }
        }
    }
}
