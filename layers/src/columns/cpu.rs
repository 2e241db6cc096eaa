//! The column passes on the CPU. The parts do not depend on the number of threads, so neither do
//! the bits of a sum.

use std::ops::Range;

use burn::tensor::DType;
use rayon::prelude::*;

use super::partial::Partial;
use super::{Columns, Form, Kept, MEAN, SCALE, SHIFT, TERMS, Terms};
use crate::activation::{Activation, activate, pull_back, specialise};
use crate::memory::watch;
use crate::raw::Raw;
use crate::simd::widened;

impl Columns {
    /// Elements in a part: whole rows, that fit the cache.
    fn part(&self) -> usize {
        (0x4000 / self.channels).max(32) * self.channels
    }

    fn parts(&self) -> usize {
        (self.rows * self.channels).div_ceil(self.part())
    }

    /// Each part's segment and elements.
    fn spans(&self) -> Vec<(usize, Range<usize>)> {
        let (length, part) = (self.rows * self.channels, self.part());
        let spans = (0..self.segments).flat_map(|segment| {
            let end = (segment + 1) * length;
            let starts = (segment * length..end).step_by(part);
            starts.map(move |start| (segment, start..end.min(start + part)))
        });
        spans.collect()
    }

    /// `tensor` cut as [`spans`](Self::spans) says, or a `None` for each part.
    fn cut<'a, T>(&self, tensor: Option<&'a mut [T]>) -> Vec<Option<&'a mut [T]>> {
        let length = self.rows * self.channels;
        let segments = tensor.into_iter().flat_map(|t| t.chunks_exact_mut(length));
        let mut parts = segments.flat_map(|segment| segment.chunks_mut(self.part()));
        (0..self.segments * self.parts())
            .map(|_| parts.next())
            .collect()
    }

    /// Changes each part of `tensor` in parallel.
    fn map(&self, tensor: &mut Raw, change: impl Fn(usize, Range<usize>, &mut [f32]) + Sync) {
        let parts = self
            .cut(Some(tensor.slice_mut()))
            .into_par_iter()
            .zip(self.spans());
        watch::kernel(|| {
            parts
                .for_each(|(part, (segment, span))| change(segment, span, part.unwrap_or_default()))
        });
    }

    /// Lets each part add to its own two rows of sums.
    fn sum(
        &self,
        beside: &Raw,
        add: impl Fn(usize, Range<usize>, &mut [f32], &mut [f32]) + Sync,
    ) -> Partial {
        let mut partial = Partial::new(beside, *self, self.parts());
        let parts = partial.sums.slice_mut().par_chunks_mut(2 * self.channels);
        watch::kernel(|| {
            parts.zip(self.spans()).for_each(|(sums, (segment, span))| {
                let (first, second) = sums.split_at_mut(self.channels);
                add(segment, span, first, second);
            })
        });
        partial
    }

    /// A segment's scale, shift and mean.
    fn terms(&self, table: Option<&Raw>, terms: Terms, segment: usize) -> [Vec<f32>; 3] {
        let mut found = [1.0, 0.0, 0.0].map(|neutral| vec![neutral; self.channels]);
        if let Some(table) = table {
            let term = |term, terms| self.term(table, segment, term, terms).to_vec();
            match terms {
                Terms::Norm => found = [SCALE, SHIFT, MEAN].map(|row| term(row, TERMS)),
                Terms::Scale => found[0] = term(0, 1),
                _ => found[1] = term(0, 1),
            }
        }
        found
    }

    fn term<'a>(&self, table: &'a Raw, segment: usize, term: usize, terms: usize) -> &'a [f32] {
        &table.slice()[(segment * terms + term) * self.channels..][..self.channels]
    }
}

pub(super) fn affine(
    columns: Columns,
    mut x: Raw,
    coefficients: Option<&Raw>,
    residual: Option<&Raw>,
    form: Form,
    gated: bool,
) -> (Raw, Option<Raw>) {
    let mut gate = gated.then(|| x.empty(&[x.count().div_ceil(4)], DType::U32));
    let count = x.count();
    let bytes = gate
        .as_mut()
        .and_then(|gate| bytemuck::cast_slice_mut::<u32, u8>(gate.slice_mut()).get_mut(..count));
    let parts = columns.cut(Some(x.slice_mut::<f32>())).into_par_iter();
    let parts = parts.zip(columns.cut(bytes)).zip(columns.spans());
    watch::kernel(|| {
        parts.for_each(|((part, gate), (segment, span))| {
            let part = part.unwrap_or_default();
            let [scale, shift, _] = columns.terms(coefficients, form.terms, segment);
            widened!({
                for row in part.chunks_mut(columns.channels) {
                    for ((z, scale), shift) in row.iter_mut().zip(&scale).zip(&shift) {
                        *z = *z * scale + shift;
                    }
                }
                if let Some(residual) = residual {
                    let terms = &residual.slice::<f32>()[span];
                    part.iter_mut().zip(terms).for_each(|(z, term)| *z += term);
                }
                for (open, z) in gate.unwrap_or_default().iter_mut().zip(&*part) {
                    *open = u8::from(*z > 0.0);
                }
            });
            specialise!(form.activation, A => for z in part {
                *z = activate(*z, A);
            });
        })
    });
    (x, gate)
}

pub(super) fn moments(columns: Columns, x: &Raw, centred: bool) -> Partial {
    let zeros = vec![0.0; columns.channels];
    columns.sum(x, |segment, span, sums, squares| {
        let pivots = if centred {
            columns.term(x, segment, columns.pivot(), columns.rows)
        } else {
            &zeros
        };
        widened!(for row in x.slice::<f32>()[span].chunks(columns.channels) {
            let values = row.iter().zip(pivots).map(|(x, pivot)| x - pivot);
            for ((sum, square), value) in sums.iter_mut().zip(&mut *squares).zip(values) {
                *sum += value;
                *square += value * value;
            }
        })
    })
}

pub(super) fn gradient_sums(columns: Columns, dy: &mut Raw, kept: Kept, replace: bool) -> Partial {
    let (channels, Kept { form, x, .. }) = (columns.channels, &kept);
    // Turns one part of `dy` into `dz`.
    let pull = |segment, span: Range<usize>, part: &mut [f32]| {
        if let Some(gate) = kept.gate {
            let gate = &bytemuck::cast_slice::<u32, u8>(gate.slice())[span];
            for (dz, &open) in part.iter_mut().zip(gate) {
                *dz = if open == 0 { 0.0 } else { *dz };
            }
        } else if let Some(x) = x {
            let [scale, shift, _] = columns.terms(kept.coefficients, form.terms, segment);
            let inputs = x.slice::<f32>()[span].chunks(channels);
            specialise!(form.activation, A => for (dz, x) in part.chunks_mut(channels).zip(inputs) {
                for (((dz, x), scale), shift) in dz.iter_mut().zip(x).zip(&scale).zip(&shift) {
                    *dz = pull_back(*dz, x * scale + shift, A);
                }
            });
        }
    };
    if replace {
        columns.map(dy, pull);
    }
    columns.sum(dy, |segment, span, sums, products| {
        let mut dz = dy.slice::<f32>()[span.clone()].to_vec();
        if !replace {
            pull(segment, span.clone(), &mut dz);
        }
        widened!(for row in dz.chunks(channels) {
            sums.iter_mut().zip(row).for_each(|(sum, dz)| *sum += dz);
        });
        if let Some(x) = x {
            let [_, _, mean] = columns.terms(kept.coefficients, form.terms, segment);
            let inputs = x.slice::<f32>()[span].chunks(channels);
            widened!(for (dz, x) in dz.chunks(channels).zip(inputs) {
                for (((product, dz), x), mean) in products.iter_mut().zip(dz).zip(x).zip(&mean) {
                    *product += dz * (x - mean);
                }
            });
        }
    })
}

pub(super) fn input_gradient(
    columns: Columns,
    mut dy: Raw,
    x: Raw,
    coefficients: &Raw,
    correction: &Raw,
    activation: Activation,
) -> Raw {
    let channels = columns.channels;
    columns.map(&mut dy, |segment, span, part| {
        let [scale, shift] = [SCALE, SHIFT].map(|t| columns.term(coefficients, segment, t, TERMS));
        let [slope, offset] = [0, 1].map(|term| columns.term(correction, segment, term, 2));
        let inputs = x.slice::<f32>()[span].chunks_exact(channels);
        specialise!(activation, A => for (dy, x) in part.chunks_exact_mut(channels).zip(inputs) {
            let terms = scale.iter().zip(shift).zip(slope.iter().zip(offset));
            for ((dy, x), ((scale, shift), (slope, offset))) in dy.iter_mut().zip(x).zip(terms) {
                *dy = pull_back(*dy, x * scale + shift, A) * scale + x * slope + offset;
            }
        });
    });
    dy
}
