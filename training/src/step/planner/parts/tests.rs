//! On random chains of layers, against a count by hand and a search of every choice.

use proptest::prelude::*;
use smolder_layers::backend::{Life, Recipe, Turn};

use super::*;

/// Each layer, of so many bytes and so much work, is made from the one before. The backward pass
/// reads them from the last to the first, and nothing else takes memory.
fn chain(layers: &[(u64, u64)]) -> Arc<Lives> {
    let count = layers.len();
    let results = layers.iter().enumerate().map(|(n, &(bytes, work))| Life {
        bytes,
        born: n,
        last_read: (n + 1).min(count - 1),
        block: Some(n),
        recipe: n.checked_sub(1).map(|before| Recipe {
            inputs: vec![before],
            is_usual: false,
            work,
            workspace: Some(0),
        }),
    });
    let turn = |n: usize, restores| {
        let peak = layers[..=n].iter().map(|layer| layer.0).sum();
        Turn {
            restores,
            start: peak,
            peak,
        }
    };
    let forward = (0..count).map(|n| turn(n, Vec::new()));
    let turns = forward.chain((0..count).rev().map(|n| turn(n, vec![n])));
    Arc::new(Lives {
        results: results.collect(),
        turns: turns.collect(),
    })
}

/// The peak and the work if each layer that is not `kept` is rebuilt for its reader alone.
fn by_hand(layers: &[(u64, u64)], kept: &[bool]) -> (u64, u64) {
    let bytes = |n: usize| layers[n].0;
    let held = |end: usize| (0..=end).filter(|&n| kept[n]).map(bytes).sum::<u64>();
    let extra = |n: usize| if kept[n] { 0 } else { bytes(n) };
    let with_input = |n: usize| extra(n) + n.checked_sub(1).map_or(0, extra);
    let (mut peak, mut work) = (0, 0);
    for n in 0..layers.len() {
        peak = peak.max(held(n) + with_input(n));
        for rebuilt in (0..=n).rev().take_while(|&other| !kept[other]) {
            peak = peak.max(held(n) + with_input(rebuilt));
            work += layers[rebuilt].1;
        }
    }
    (peak, work)
}

/// The first layer has no recipe.
fn choices(count: usize) -> impl Iterator<Item = Vec<bool>> {
    (0..1 << (count - 1))
        .map(move |bits| (0..count).map(|n| (2 * bits + 1) >> n & 1 == 1).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, ..crate::step::seeded() })]

    #[test]
    fn the_simulation_agrees_with_a_count_by_hand(
        layers in prop::collection::vec((1..100u64, 1..100u64), 2..8),
    ) {
        let simulation = Simulation::new(chain(&layers));
        for kept in choices(layers.len()) {
            let fate = |&is_kept: &bool| if is_kept { Fate::Kept } else { Fate::Rebuilt(0) };
            let outcome = simulation.outcome(&kept.iter().map(fate).collect::<Vec<_>>());
            prop_assert_eq!((outcome.peak(), outcome.work), by_hand(&layers, &kept), "{:?}", kept);
        }
    }

    #[test]
    fn the_choice_fits_and_is_nearly_as_fast_as_the_best(
        layers in prop::collection::vec((20..100u64, 20..100u64), 4..9),
        share in 0.7..1.0f64,
    ) {
        let mut descent = Descent::new(chain(&layers), 3000);
        let ceiling = (descent.peak() as f64 * share) as u64;
        let outcomes = choices(layers.len()).map(|kept| by_hand(&layers, &kept));
        let best = outcomes.filter(|(peak, _)| *peak <= ceiling).map(|(_, work)| work).min();
        let guess = descent.fastest(ceiling);
        if let Some(best) = best {
            prop_assert!(guess.peak <= ceiling && guess.work <= best + best / 4);
        }
    }
}
