//! A pass of a convolution, described to cuDNN.

use burn::tensor::DType;
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendDescriptorType_t::*, cudnnConvolutionMode_t::*,
    cudnnDataType_t::CUDNN_DATA_FLOAT,
};

use super::backend_api::{self, Descriptor, Graph, Source};
use super::{Candidate, Context, Failure, Problem};
use crate::conv::geometry::Pass;
use crate::window::{Axis, Window};

pub(super) fn candidates(context: &Context, p: Problem) -> Result<Vec<Candidate<'_>>, Failure> {
    let g = p.geometry;
    let flat = g.window.depth == Window::POINT.depth;
    let axes = &g.window.axes()[usize::from(flat)..];
    let each = |of: fn(&Axis) -> usize| axes.iter().map(|a| of(a) as i64).collect::<Vec<_>>();

    // cuDNN takes sizes as `[outer, channels, ..]` and learns the layout from the strides. It
    // infers the groups from the channels of the input and the weight.
    let tensor = |position, outer: usize, channels: usize, spatial: Vec<i64>| {
        let shape = [vec![outer as i64, channels as i64], spatial].concat();
        let mut strides = vec![1; shape.len()];
        let mut stride = channels as i64;
        for dim in (2..shape.len()).rev().chain([0]) {
            strides[dim] = stride;
            stride *= shape[dim];
        }
        Descriptor::tensor(position, p.dtype, &shape, &strides)?.finalize()
    };
    let [x, w, y] = match p.pass {
        Pass::Forward => [0, 1, 2],
        Pass::Input => [2, 1, 0],
        Pass::Weight => [1, 2, 0],
    };
    let x = tensor(x, g.batch, g.in_channels, each(|a| a.input))?;
    let w = tensor(w, g.out_channels, g.group_inputs(), each(|a| a.kernel))?;
    let y = tensor(y, g.batch, g.out_channels, each(|a| a.output))?;
    let convolution = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
        .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &[CUDNN_DATA_FLOAT])?
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &[CUDNN_CROSS_CORRELATION])?
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[axes.len() as i64])?
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &each(|a| a.padding))?
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &each(|a| a.padding))?
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, &each(|a| a.dilation))?
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &each(|a| a.stride))?
        .finalize()?;

    let (kind, names) = match p.pass {
        Pass::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        Pass::Input => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Pass::Weight => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    };
    let operation = Descriptor::new(kind)?
        .link(names[0], &x)?
        .link(names[1], &w)?
        .link(names[2], &y)?
        .link(names[3], &convolution)?
        .set(names[4], &[1f32])?
        .set(names[5], &[f32::from(p.accumulate)])?
        .finalize()?;
    let graph = Graph {
        operations: vec![operation],
        sources: (0..3).map(|number| Source::Operand(number, 0)).collect(),
        exact: p.dtype == DType::F32 && !p.tf32,
    };
    backend_api::candidates(context, graph)
}
