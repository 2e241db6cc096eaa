//! Copies between a tensor and a part of it.

use std::ops::Range;

use cubecl::prelude::*;
use rayon::prelude::*;

use crate::launch::{cube_dim, threads};
use crate::memory::watch;
use crate::{Channels, raw::Raw};

/// A range along one dimension of a contiguous tensor.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub whole: Vec<usize>,
    part: Vec<usize>,
    /// In elements: of the whole's runs that start with the dimension, and of the part in each.
    stride: usize,
    run: Range<usize>,
}

impl Block {
    pub fn new(whole: &[usize], dim: usize, range: Range<usize>) -> Self {
        assert!(
            !range.is_empty() && range.end <= whole[dim],
            "{range:?} is no part of a dimension of {}",
            whole[dim]
        );
        let (mut part, inner) = (whole.to_vec(), whole[dim + 1..].iter().product::<usize>());
        part[dim] = range.len();
        Self {
            whole: whole.to_vec(),
            part,
            stride: whole[dim] * inner,
            run: range.start * inner..range.end * inner,
        }
    }

    /// As [`new`](Self::new), from the caller's view of a tensor.
    pub fn of(shape: &[usize], dim: usize, range: Range<usize>) -> Self {
        let channels = Channels::of_rank(shape.len());
        let order = channels.shape(&(0..shape.len()).collect::<Vec<_>>());
        let dim = order
            .iter()
            .position(|&other| other == dim)
            .expect("the tensor has this dimension");
        Self::new(&channels.shape(shape), dim, range)
    }

    pub fn read(&self, whole: &Raw) -> Raw {
        let mut part = whole.empty(&self.part, whole.dtype());
        self.copy(whole, &mut part, true, false);
        part
    }

    pub fn write(&self, part: &Raw, whole: &mut Raw, accumulate: bool) {
        self.copy(part, whole, false, accumulate);
    }

    fn copy(&self, source: &Raw, target: &mut Raw, reading: bool, accumulate: bool) {
        let (length, count) = (self.run.len(), self.part.iter().product::<usize>());
        let (whole, part) = ([self.stride, self.run.start], [length, 0]);
        let (from, to) = if reading {
            (whole, part)
        } else {
            (part, whole)
        };
        assert!(
            source.count() * length == count * from[0] && target.count() * length == count * to[0]
        );
        if !source.is_gpu() {
            // Elements have 32 bits, and only floats are added.
            let runs = target
                .words_mut()
                .par_chunks_mut(to[0])
                .zip(source.words().par_chunks(from[0]));
            return watch::kernel(|| {
                runs.with_min_len(64).for_each(|(target, source)| {
                    let (target, source) =
                        (&mut target[to[1]..][..length], &source[from[1]..][..length]);
                    match accumulate {
                        true => target
                            .iter_mut()
                            .zip(source)
                            .for_each(|(sum, term)| *sum += term),
                        false => target.copy_from_slice(source),
                    }
                })
            });
        }
        let width = [length, self.stride, self.run.start].map(|size| source.width(size));
        let width = width.into_iter().min().unwrap_or(1);
        let [from, to] =
            [from, to].map(|[stride, start]| RunsLaunch::new(stride / width, start / width));
        // SAFETY: by the assertion above, both tensors have a run for each of the part's.
        unsafe {
            copy_kernel::launch_unchecked(
                source.client(),
                threads(count / width),
                cube_dim(),
                width,
                source.arg(),
                target.arg(),
                from,
                to,
                length / width,
                count / width,
                accumulate,
                source.elem(),
            );
        }
    }
}

#[derive(CubeType, CubeLaunch)]
struct Runs {
    stride: usize,
    start: usize,
}

#[cube(launch_unchecked)]
fn copy_kernel<E: Numeric, N: Size>(
    source: &[Vector<E, N>],
    target: &mut [Vector<E, N>],
    from: &Runs,
    to: &Runs,
    length: usize,
    count: usize,
    #[comptime] accumulate: bool,
    #[define(E)] _type: ElemType,
) {
    if ABSOLUTE_POS < count {
        let (run, at) = (ABSOLUTE_POS / length, ABSOLUTE_POS % length);
        let value = source[run * from.stride + from.start + at];
        if accumulate {
            target[run * to.stride + to.start + at] += value;
        } else {
            target[run * to.stride + to.start + at] = value;
        }
    }
}
