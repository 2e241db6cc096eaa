//! Inspects a model without allocating the parameters that Burn initializes lazily.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};
use burn_flex::{FlexTensor, Layout};

use super::paper;
use crate::raw::Raw;

/// The sizes in bytes of a model's float tensors, as f32. A tied tensor counts once.
#[derive(Clone, Copy, Debug, Default)]
pub struct ParameterSizes {
    /// The total of the tensors that have their values.
    pub initialized: u64,
    /// The total of the lazy parameters that have none yet.
    pub uninitialized: u64,
    /// The largest of the latter.
    pub largest_uninitialized: u64,
}

impl ParameterSizes {
    /// Measures `model` without initializing any parameter.
    pub fn measure(model: &impl Module) -> Self {
        struct Collector(HashMap<(ParamId, bool), u64>);
        impl ModuleVisitor for Collector {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let bytes = param.lazy_shape().num_elements() * size_of::<f32>();
                self.0
                    .insert((param.id, param.is_initialized()), bytes as u64);
            }
        }
        let (mut collector, mut sizes) = (Collector(HashMap::new()), Self::default());
        model.visit(&mut collector);
        for ((_, is_initialized), bytes) in collector.0 {
            if is_initialized {
                sizes.initialized += bytes;
            } else {
                sizes.uninitialized += bytes;
                sizes.largest_uninitialized = sizes.largest_uninitialized.max(bytes);
            }
        }
        sizes
    }
}

/// Replaces each uninitialized parameter of a model on the CPU by a meta tensor, which has the
/// parameter's shape and strides but no memory. The result is only good for reading those.
pub fn to_meta_model<M: Module>(model: M) -> M {
    struct Mapper;
    impl ModuleMapper for Mapper {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let device = param.lazy_device();
            if param.is_initialized() || device.clone().without_autodiff() != Device::flex() {
                return param;
            }
            let (id, shape) = (param.id, param.lazy_shape());
            let bytes = paper::zeros(shape.num_elements());
            let tensor = Raw::from(FlexTensor::new(
                bytes,
                Layout::contiguous(shape),
                DType::F32,
            ));
            // Loading applies the layer's own layout, such as a convolution's channels-last.
            param.transform_for_load(tensor.into_tensor(), id)
        }
    }
    paper::during(|| model.map(&mut Mapper))
}
