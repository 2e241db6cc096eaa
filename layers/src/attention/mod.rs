//! Multi-head attention, with no matrix of all tokens against all tokens in either pass.

mod cpu;
mod held;
mod on_units;
mod sizes;
mod split;
mod team;
mod tiled;

use burn::tensor::{DType, Tensor};

use crate::autodiff::{Op, Rebuild, Saved};
use crate::memory::{ledger, watch};
use crate::{Channels, concat, cuda, narrow, raw::Raw};

/// The sizes of one attention. Queries are rows of `[query, key, value]`, each of all heads. The
/// context's rows end in `[key, value]`, and its last ones are the queries' own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub batch: usize,
    pub count: usize,
    /// Features of one head.
    pub size: usize,
    pub queries: usize,
    pub keys: usize,
    /// The length of a row of the context.
    pub context_row: usize,
    pub causal: bool,
}

impl Heads {
    fn new(
        [batch, queries, row]: [usize; 3],
        context: [usize; 3],
        count: usize,
        causal: bool,
    ) -> Self {
        assert!(
            row.is_multiple_of(3 * count),
            "{row} features are no queries, keys and values of {count} heads"
        );
        Self {
            batch,
            count,
            size: row / 3 / count,
            queries,
            keys: context[1],
            context_row: context[2],
            causal,
        }
    }

    /// Features of all heads.
    pub fn width(&self) -> usize {
        self.count * self.size
    }

    pub fn scale(&self) -> f32 {
        (self.size as f32).sqrt().recip()
    }

    /// The result, and for each head and query the logarithm of its softmax's divisor.
    fn forward(self, qkv: &Raw, context: &Raw) -> [Raw; 2] {
        let mut out = qkv.empty(&[self.batch, self.queries, self.width()], qkv.dtype());
        let mut divisors = qkv.empty(&[self.batch, self.count, self.queries], DType::F32);
        ledger::products(2 * out.count() * self.keys, &out);
        if !qkv.is_gpu() {
            watch::record_scratch(|| cpu::estimate_scratch(self, out.count()));
            watch::kernel(|| {
                cpu::forward(
                    self,
                    qkv.slice(),
                    context.slice(),
                    out.slice_mut(),
                    divisors.slice_mut(),
                )
            });
        } else if self.context_row != 3 * self.width()
            || !cuda::attend(self, &[qkv], &[&out, &divisors])
        {
            match on_units::can_run(self, qkv) {
                true => on_units::forward(self, qkv, &out, &divisors),
                false => tiled::forward(self, qkv, context, &out, &divisors),
            }
        }
        [out, divisors]
    }

    /// From `qkv`, the two results of the forward pass, and the first one's gradient.
    fn backward(self, inputs: [&Raw; 4]) -> Raw {
        let mut d_qkv = inputs[0].empty(&inputs[0].shape(), inputs[0].dtype());
        ledger::products(5 * inputs[1].count() * self.keys, &d_qkv);
        if !d_qkv.is_gpu() {
            watch::record_scratch(|| cpu::estimate_scratch(self, d_qkv.count()));
            watch::kernel(|| cpu::backward(self, inputs.map(Raw::slice), d_qkv.slice_mut()));
        } else if !cuda::attend(self, &inputs, &[&d_qkv]) {
            match on_units::can_run(self, inputs[0]) {
                true => on_units::backward(self, inputs, &d_qkv),
                false => tiled::backward(self, inputs, &d_qkv),
            }
        }
        d_qkv
    }
}

/// Self-attention, from `[batch, tokens, 3 · features]` to `[batch, tokens, features]`. A token's
/// input is its query, key and value, each with the heads side by side. With `causal`, it sees no
/// later token. It keeps its input, its result, and a number for each head and token.
pub fn attention(qkv: Tensor<3>, heads: usize, causal: bool) -> Tensor<3> {
    let (heads, mut op) = (Heads::new(qkv.dims(), qkv.dims(), heads, causal), Op::new());
    let (qkv, edge) = op.input(qkv);
    let qkv = Channels::Last.admit(qkv);
    let [out, divisors] = heads.forward(&qkv, &qkv);
    let input = edge.save(&qkv);
    op.rebuild_with(Rebuild::IfScheduled, [input.clone()], move |mut inputs| {
        let qkv = Channels::Last.admit(inputs.remove(0));
        let [out, _] = heads.forward(&qkv, &qkv);
        out
    });
    let saved = [input, op.save_result(&out)];
    op.finish(out, move |gradient, gradients| {
        let [qkv, out] = saved.map(Saved::restore).map(|t| Channels::Last.admit(t));
        let gradient = gradient.dense(qkv.dtype());
        gradients.give(&edge, heads.backward([&qkv, &out, &divisors, &gradient]));
    })
}

/// The keys and values of the tokens so far, so that sampling only computes each new one.
#[derive(Clone, Debug, Default)]
pub struct KeyValueCache(Option<Tensor<3>>);

impl KeyValueCache {
    /// The tokens so far.
    pub fn tokens(&self) -> usize {
        self.0.as_ref().map_or(0, |context| context.dims()[1])
    }

    /// Causal [`attention`] for tokens that follow those so far, which it then adds to them. It is
    /// for inference: the result is off the autodiff device.
    pub fn attend(&mut self, qkv: Tensor<3>, heads: usize) -> Tensor<3> {
        let (shape, qkv) = (qkv.dims(), qkv.without_autodiff());
        let new = narrow(qkv.clone(), 2, shape[2] / 3..shape[2]);
        let context = concat(self.0.take().into_iter().chain([new]).collect(), 1);
        self.0 = Some(context.clone());
        let heads = Heads::new(shape, context.dims(), heads, true);
        let [qkv, context] = [qkv, context].map(|tensor| Channels::Last.admit(tensor.into()));
        let [out, _] = heads.forward(&qkv, &context);
        out.into_tensor()
    }
}
