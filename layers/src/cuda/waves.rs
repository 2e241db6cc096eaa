//! An exact f32 product in two launches. A card runs its tiles in waves, and the last may leave most
//! of it idle. So the rows that fill whole waves go first, and the rest get a kernel that suits them.

use std::sync::Arc;

use burn::tensor::DType;

use super::{Candidate, Context, Engine, Failure, Problem, matmul};
use crate::conv::geometry::{Geometry, Pass};

/// The side of a tile of cuBLASLt's fastest kernels, of which a multiprocessor runs two at once.
const TILE: usize = 128;
/// Beside more waves than these, the last one hardly counts.
const MOST_WAVES: usize = 8;
/// The ranks of the two parts' engines, in the order in which they are tried together.
const PAIRS: [[usize; 2]; 5] = [[0, 0], [1, 0], [0, 1], [2, 0], [0, 2]];

/// The first rows of a result, if they fill a few whole waves and leave some over.
fn in_whole_waves([rows, columns]: [usize; 2], processors: usize) -> Option<usize> {
    let (across, wave) = (columns.div_ceil(TILE), 2 * processors);
    let waves = rows.div_ceil(TILE) * across / wave;
    let first = waves * wave / across * TILE;
    (waves <= MOST_WAVES && (1..rows).contains(&first)).then_some(first)
}

/// For a card of so many multiprocessors. Other types have kernels for enough sizes of tile.
pub(super) fn candidates(
    context: &Context,
    problem: Problem,
    workspace: usize,
    processors: Option<u32>,
) -> Result<Vec<Candidate<'_>>, Failure> {
    let g = problem.geometry;
    let [read, written] = match problem.pass {
        _ if problem.dtype != DType::F32 || problem.tf32 => return Ok(Vec::new()),
        Pass::Weight => return Ok(Vec::new()),
        Pass::Forward => [g.in_channels, g.out_channels],
        Pass::Input => [g.out_channels, g.in_channels],
    };
    let split = |processors| in_whole_waves([g.in_pixels(), written], processors as usize);
    let Some(rows) = processors.and_then(split) else {
        return Ok(Vec::new());
    };
    let engines = |rows| -> Result<Vec<_>, Failure> {
        let geometry = Geometry::linear(rows, g.in_channels, g.out_channels);
        let part = Problem {
            geometry,
            ..problem
        };
        let candidates = matmul::candidates(context, part, workspace)?;
        candidates.iter().map(|build| build()).collect()
    };
    let (firsts, rests) = (engines(rows)?, engines(g.in_pixels() - rows)?);
    let pairs = PAIRS.into_iter().filter_map(|[first, rest]| {
        let engine: Arc<dyn Engine> = Arc::new(InTwo {
            first: firsts.get(first)?.clone(),
            rest: rests.get(rest)?.clone(),
            skipped: [read, written].map(|row| (rows * row * size_of::<f32>()) as u64),
        });
        Some(Box::new(move || Ok(engine.clone())) as Candidate)
    });
    Ok(pairs.collect())
}

struct InTwo {
    first: Arc<dyn Engine>,
    rest: Arc<dyn Engine>,
    /// The bytes of the first part, in the first operand and in the result.
    skipped: [u64; 2],
}

impl Engine for InTwo {
    fn workspace(&self) -> usize {
        self.first.workspace().max(self.rest.workspace())
    }

    unsafe fn run(&self, context: &Context, operands: &[u64], scratch: u64) -> Result<(), Failure> {
        let ([read, written], mut rest) = (self.skipped, operands.to_vec());
        rest[0] += read;
        // The result, and any addend, which comes after the weight and the bias.
        let results = &mut rest[3.min(operands.len() - 1)..];
        results.iter_mut().for_each(|place| *place += written);
        // SAFETY: the caller vouches for the whole operands, whose rows the parts share out. One
        // follows the other in the stream, so both can use the workspace.
        unsafe {
            self.first.run(context, operands, scratch)?;
            self.rest.run(context, &rest, scratch)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::sync::Mutex;

    /// Notes the operands of each run.
    #[derive(Default)]
    struct Spy(Mutex<Vec<Vec<u64>>>);

    impl Engine for Spy {
        fn workspace(&self) -> usize {
            0
        }

        unsafe fn run(&self, _: &Context, operands: &[u64], _: u64) -> Result<(), Failure> {
            crate::lock(&self.0).push(operands.to_vec());
            Ok(())
        }
    }

    #[test]
    fn the_rest_starts_later_in_all_but_the_weight_and_the_bias() {
        for moved in [&[1, 0, 2][..], &[1, 0, 0, 2], &[1, 0, 0, 2, 2]] {
            let (spy, whole) = (Arc::new(Spy::default()), vec![0; moved.len()]);
            let engine = InTwo {
                first: spy.clone(),
                rest: spy.clone(),
                skipped: [1, 2],
            };
            let stream = std::ptr::null_mut();
            // SAFETY: a spy touches no memory.
            unsafe { engine.run(&Context { stream }, &whole, 0) }.unwrap();
            assert_eq!(*crate::lock(&spy.0), [whole, moved.to_vec()]);
        }
    }

    #[test]
    fn a_quarter_of_a_wave_is_split_off() {
        assert_eq!(in_whole_waves([64 * 197, 768], 132), Some(88 * TILE));
        assert_eq!(in_whole_waves([88 * TILE, 768], 132), None);
        assert_eq!(in_whole_waves([1000, 768], 132), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_first_part_takes_a_wave_less_than_the_whole(
            rows in 1..20_000usize,
            columns in 1..2000usize,
            processors in 10..200usize,
        ) {
            let waves = |rows: usize| {
                (rows.div_ceil(TILE) * columns.div_ceil(TILE)).div_ceil(2 * processors)
            };
            if let Some(first) = in_whole_waves([rows, columns], processors) {
                prop_assert!(first < rows && waves(first) < waves(rows));
                prop_assert!(waves(first + TILE) > waves(first));
            }
        }
    }
}
