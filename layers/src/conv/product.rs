//! The product of an input and a weight, with its backward pass. Convolutions, their transposes
//! and linear layers are all this.

use burn::tensor::{DType, Tensor};

use super::geometry::{Geometry, Pass};
use super::{cpu, depthwise, pairs, tiled};
use crate::autodiff::{Edge, Op, Rebuild};
use crate::columns::{Columns, Form, Kept, Terms};
use crate::memory::{ledger, watch};
use crate::{Activation, Channels, cuda, raw::Raw};

#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub geometry: Geometry,
    pub channels: Channels,
    /// Runs the geometry from its output to its input.
    pub transposed: bool,
}

/// The type that a product is computed in: the narrower of the two.
pub(crate) fn common_dtype(x: &Raw, weight: &Raw) -> DType {
    x.compute_dtype(std::cmp::min_by_key(x.dtype(), weight.dtype(), DType::size))
}

const BIAS: Form = Form {
    terms: Terms::Shift,
    activation: Activation::Identity,
};

impl Product {
    /// The product plus `bias` and `addend`. `shape` is that of the result, with its channels last.
    pub fn apply<const D: usize, const W: usize>(
        self,
        input: Tensor<D>,
        weight: Tensor<W>,
        shape: &[usize],
        bias: Option<Tensor<1>>,
        addend: Option<Tensor<D>>,
    ) -> Tensor<D> {
        let Self {
            geometry,
            channels,
            transposed,
        } = self;
        let [forward, back] = match transposed {
            false => [Pass::Forward, Pass::Input],
            true => [Pass::Input, Pass::Forward],
        };
        let mut op = Op::new();
        let (x, x_edge) = op.input(input);
        let (w, w_edge) = op.input(weight);
        let (bias, bias_edge) = bias.map(|tensor| op.input(tensor)).unzip();
        let (addend, addend_edge) = addend.map(|tensor| op.input(tensor)).unzip();
        let dtype = common_dtype(&x, &w);
        let to_kernel = move |tensor| channels.to_kernel(tensor, dtype);

        let x = to_kernel(x);
        let (x_shape, x) = (x.shape(), channels.to_caller(x));
        let saved = w_edge.is_tracked().then(|| x_edge.save(&x));
        let (shape, weight) = (shape.to_vec(), w.clone());
        let compute = move |inputs: Vec<Raw>| {
            let mut inputs = inputs.into_iter().map(to_kernel);
            let (x, addend) = (inputs.next().expect("`x` comes first"), inputs.next());
            let operands = [&x, &to_kernel(weight.clone())];
            channels.to_caller(match (&bias, addend) {
                (Some(bias), addend) => biased(
                    forward,
                    geometry,
                    operands,
                    bias,
                    addend,
                    x.empty(&shape, dtype),
                ),
                (None, Some(sum)) => run(forward, geometry, operands, sum.into_writable(), true),
                (None, None) => run(forward, geometry, operands, x.empty(&shape, dtype), false),
            })
        };
        let inputs: Vec<_> = [x].into_iter().chain(addend).collect();
        let edges = [&x_edge].into_iter().chain(&addend_edge);
        let kept = edges.zip(&inputs).map(|(edge, input)| edge.save(input));
        op.rebuild_with(Rebuild::IfScheduled, kept, compute.clone());

        op.finish(compute(inputs), move |gradient, gradients| {
            let (mut dy, w) = (to_kernel(gradient), to_kernel(w));
            if let Some(edge) = bias_edge.filter(Edge::is_tracked) {
                let (columns, kept) = (Columns::whole(&dy), Kept::nothing(BIAS));
                let sums = columns.gradient_sums(&mut dy, kept, false);
                let dtype = dy.compute_dtype(edge.dtype());
                gradients.give(&edge, sums.total(false, &[columns.channels], 1.0, dtype));
            }
            let mut pull = |pass, edge: &Edge, operands: [&Raw; 2], shape: &[usize]| {
                // An earlier gradient of a wider type is added afterwards, and not rounded.
                let earlier = (edge.dtype() == dtype)
                    .then(|| gradients.take(edge))
                    .flatten();
                let accumulate = earlier.is_some();
                let target = match earlier {
                    Some(earlier) => to_kernel(earlier).into_writable(),
                    None => dy.empty(shape, dtype),
                };
                let gradient = run(pass, geometry, operands, target, accumulate);
                gradients.give(edge, channels.to_caller(gradient));
            };
            // In this order the input is gone before its gradient needs room.
            if let Some(saved) = saved {
                let x = to_kernel(saved.restore());
                let operands = if transposed { [&x, &dy] } else { [&dy, &x] };
                pull(Pass::Weight, &w_edge, operands, &w.shape());
            }
            if x_edge.is_tracked() {
                ledger::next_turn();
                pull(back, &x_edge, [&dy, &w], &x_shape);
            }
            if let Some(edge) = addend_edge {
                gradients.give(&edge, channels.to_caller(dy));
            }
        })
    }
}

/// As [`run`], plus `bias` and `addend`, which cuBLASLt adds before it writes.
fn biased(
    pass: Pass,
    g: Geometry,
    [x, w]: [&Raw; 2],
    bias: &Raw,
    addend: Option<Raw>,
    out: Raw,
) -> Raw {
    if out.is_gpu()
        && pass == Pass::Forward
        && cuda::project(g, [x, w], bias, addend.as_ref(), &out)
    {
        return out;
    }
    let (out, bias) = (
        run(pass, g, [x, w], out, false),
        bias.clone().dense(DType::F32),
    );
    let (out, _) = Columns::whole(&out).affine(out, Some(&bias), addend.as_ref(), BIAS, false);
    out
}

/// One pass, on the best kernel that the device has. All operands are channels-last. For a linear
/// layer's geometry, `out` may be f32 while `a` and `b` are 16-bit.
pub(crate) fn run(
    pass: Pass,
    g: Geometry,
    [a, b]: [&Raw; 2],
    mut out: Raw,
    accumulate: bool,
) -> Raw {
    if pass == Pass::Weight && out.is_gpu() && pairs::run(g, [a, b], &out, accumulate) {
        return out;
    }
    ledger::products(g.products(), a);
    // cuDNN's engines for a depthwise convolution are several times slower than these kernels.
    if g.is_depthwise() {
        depthwise::run(pass, g, a, b, &mut out, accumulate);
    } else if out.is_gpu() {
        if tiled::is_faster(pass, g, &out) || !cuda::convolve(pass, g, [a, b, &out], accumulate) {
            tiled::run(pass, g, a, b, &out, accumulate);
        }
    } else {
        let out = out.slice_mut();
        watch::record_scratch(|| cpu::estimate_scratch(pass, g));
        watch::kernel(|| cpu::run(pass, g, a.slice(), b.slice(), out, accumulate));
    }
    out
}
