//! Attention on the CPU: a head for each thread, and a few queries at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::Heads;
use crate::matrix::{Matrix, estimate_packing};
use crate::quick::exp;
use crate::simd::{highest, sum, widened};

const QUERIES: usize = 64;

/// One head of one sample.
struct Head<'a> {
    heads: Heads,
    sample: usize,
    index: usize,
    qkv: &'a [f32],
    context: &'a [f32],
}

impl<'a> Head<'a> {
    fn all(
        heads: Heads,
        qkv: &'a [f32],
        context: &'a [f32],
    ) -> impl IndexedParallelIterator<Item = Self> {
        (0..heads.batch * heads.count)
            .into_par_iter()
            .map(move |number| Self {
                heads,
                sample: number / heads.count,
                index: number % heads.count,
                qkv,
                context,
            })
    }

    /// This head's features of some queries, in a tensor whose rows have `row` elements.
    fn rows<'b>(&self, tensor: &'b [f32], row: usize, queries: &Range<usize>) -> Matrix<'b> {
        let start =
            (self.sample * self.heads.queries + queries.start) * row + self.index * self.heads.size;
        Matrix::rows(&tensor[start..], [queries.len(), self.heads.size], row)
    }

    /// Each block of queries, with its keys and values as far as it can see.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, usize, [Matrix<'a>; 3])> {
        let h = self.heads;
        (0..h.queries).step_by(QUERIES).map(move |start| {
            let queries = start..h.queries.min(start + QUERIES);
            let seen = if h.causal {
                queries.end + h.keys - h.queries
            } else {
                h.keys
            };
            let [keys, values] = [2, 1].map(|from_end| {
                let start = (self.sample * h.keys + 1) * h.context_row - from_end * h.width();
                Matrix::rows(
                    &self.context[start + self.index * h.size..],
                    [seen, h.size],
                    h.context_row,
                )
            });
            let matrices = [self.rows(self.qkv, 3 * h.width(), &queries), keys, values];
            (queries, seen, matrices)
        })
    }

    /// The scaled scores, with minus infinity where a query may not look.
    fn scores(&self, queries: &Range<usize>, seen: usize, q: Matrix, k: Matrix) -> Vec<f32> {
        let mut scores = vec![0.0; queries.len() * seen];
        q.times(k.transposed(), &mut scores, seen, false);
        for (row, query) in scores.chunks_mut(seen).zip(queries.clone()) {
            let scale = self.heads.scale();
            row.iter_mut().for_each(|score| *score *= scale);
            if self.heads.causal {
                row[seen - (queries.end - 1 - query)..].fill(f32::NEG_INFINITY);
            }
        }
        scores
    }
}

/// From `[batch, heads, parts, tokens, size]` to `[batch, tokens, parts, heads, size]`.
fn interleave(h: Heads, by_head: &[Vec<f32>], out: &mut [f32]) {
    let parts = by_head[0].len() / h.queries / h.size;
    out.par_chunks_mut(h.size)
        .enumerate()
        .with_min_len(256)
        .for_each(|(at, features)| {
            let (head, part, token) = (at % h.count, at / h.count % parts, at / h.count / parts);
            let source = &by_head[token / h.queries * h.count + head];
            features.copy_from_slice(
                &source[(part * h.queries + token % h.queries) * h.size..][..h.size],
            );
        });
}

/// Returns an upper bound on the f32 values that a pass with a result of `output_len` allocates: that
/// result by head, and for each thread a block's scores and their gradients.
pub(super) fn estimate_scratch(h: Heads, output_len: usize) -> usize {
    let thread_count = rayon::current_num_threads().min(h.batch * h.count);
    let packing = estimate_packing([h.keys, QUERIES.max(h.size), QUERIES.max(h.size)]);
    output_len + thread_count * (2 * QUERIES * h.keys + packing)
}

pub(super) fn forward(
    h: Heads,
    qkv: &[f32],
    context: &[f32],
    out: &mut [f32],
    divisors: &mut [f32],
) {
    let heads = Head::all(h, qkv, context).zip(divisors.par_chunks_mut(h.queries));
    let by_head = heads.map(|(head, divisors)| {
        let mut out = vec![0.0; h.queries * h.size];
        for (queries, seen, [q, k, v]) in head.blocks() {
            let mut weights = head.scores(&queries, seen, q, k);
            for (row, divisor) in weights.chunks_mut(seen).zip(&mut divisors[queries.clone()]) {
                *divisor = widened!({
                    let top = highest(row);
                    for score in &mut *row {
                        *score = exp(*score - top);
                    }
                    let total = sum(row, row, |weight, _| weight);
                    row.iter_mut().for_each(|weight| *weight /= total);
                    top + total.ln()
                });
            }
            let weights = Matrix::rows(&weights, [queries.len(), seen], seen);
            weights.times(v, &mut out[queries.start * h.size..], h.size, false);
        }
        out
    });
    interleave(h, &by_head.collect::<Vec<_>>(), out);
}

pub(super) fn backward(h: Heads, [qkv, _, divisors, d_out]: [&[f32]; 4], d_qkv: &mut [f32]) {
    let by_head = Head::all(h, qkv, qkv)
        .zip(divisors.par_chunks(h.queries))
        .map(|(head, divisors)| {
            let mut all = vec![0.0; 3 * h.queries * h.size];
            let (dq, rest) = all.split_at_mut(h.queries * h.size);
            let (dk, dv) = rest.split_at_mut(h.queries * h.size);
            for (queries, seen, [q, k, v]) in head.blocks() {
                let (mut weights, d_out) = (
                    head.scores(&queries, seen, q, k),
                    head.rows(d_out, h.width(), &queries),
                );
                let mut d_scores = vec![0.0; weights.len()];
                d_out.times(v.transposed(), &mut d_scores, seen, false);
                let rows = weights.chunks_mut(seen).zip(d_scores.chunks_mut(seen));
                let (rows, scale) = (rows.zip(&divisors[queries.clone()]), h.scale());
                widened!(for ((weights, d_scores), &divisor) in rows {
                    for score in &mut *weights {
                        *score = exp(*score - divisor);
                    }
                    let mean = sum(weights, d_scores, |weight, d| weight * d);
                    for (d, weight) in d_scores.iter_mut().zip(weights) {
                        *d = *weight * (*d - mean) * scale;
                    }
                });
                let [weights, d_scores] =
                    [&weights, &d_scores].map(|m| Matrix::rows(m, [queries.len(), seen], seen));
                weights.transposed().times(d_out, dv, h.size, true);
                d_scores.transposed().times(q, dk, h.size, true);
                d_scores.times(k, &mut dq[queries.start * h.size..], h.size, false);
            }
            all
        });
    interleave(h, &by_head.collect::<Vec<_>>(), d_qkv);
}
