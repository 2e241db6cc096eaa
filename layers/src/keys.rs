//! A module's float tensors under PyTorch's keys: the names of the fields, joined by dots.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{DType, Tensor, TensorData};

use crate::autodiff::Var;

/// The fields from a model down to the module that a visitor or a mapper is in.
#[derive(Debug, Default)]
pub struct Path(Vec<Option<String>>);

impl Path {
    /// Follows `enter_module`. The variant of an enum is no part of a key.
    pub fn enter(&mut self, name: &str, container: &str) {
        self.0
            .push((!container.starts_with("Enum:")).then(|| name.to_owned()));
    }

    /// Follows `exit_module`.
    pub fn exit(&mut self) {
        self.0.pop();
    }

    /// The key of what is there.
    pub fn key(&self) -> String {
        let names: Vec<_> = self.0.iter().flatten().map(String::as_str).collect();
        names.join(".")
    }
}

/// The way down to a tensor, with what is gathered or given out along it.
struct Walk<T>(Path, T);

macro_rules! follow_the_path {
    () => {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.0.enter(name, container);
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.exit();
        }
    };
}

/// In the module's own order. No parameter is initialised for it.
pub fn shapes(module: &impl Module) -> Vec<(String, Vec<usize>)> {
    let mut walk = Walk(Path::default(), Vec::<(_, Vec<usize>)>::new());
    module.visit(&mut walk);
    walk.1
}

impl ModuleVisitor for Walk<Vec<(String, Vec<usize>)>> {
    follow_the_path!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1.push((self.0.key(), param.lazy_shape().to_vec()));
    }
}

/// Parameters and running statistics in the module's own order. A tied one comes up each time.
pub fn tensors(module: &impl Module) -> Vec<(String, Var)> {
    let mut walk = Walk(Path::default(), Vec::<(_, Var)>::new());
    module.visit(&mut walk);
    walk.1
}

impl ModuleVisitor for Walk<Vec<(String, Var)>> {
    follow_the_path!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1.push((self.0.key(), param.val().into()));
    }
}

/// A tensor whose shape differs from that of the parameter with its key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{key}` has shape {actual:?}, but the module expects {expected:?}")]
pub struct ShapeMismatch {
    /// The parameter's key.
    pub key: String,
    /// The parameter's shape.
    pub expected: Vec<usize>,
    /// The shape of the given tensor.
    pub actual: Vec<usize>,
}

/// As [`try_load`], for values that are known to have the module's shapes.
///
/// # Panics
/// If a tensor's shape differs from its parameter's.
#[track_caller]
pub fn load<M: Module>(module: M, values: impl FnMut(&str) -> Option<TensorData>) -> M {
    match try_load(module, values) {
        Ok(module) => module,
        Err(mismatch) => panic!("keys::load: {mismatch}"),
    }
}

/// Loads what `values` returns for each key, in f32. For `None` the parameter is unchanged.
///
/// # Errors
/// The first tensor whose shape differs from its parameter's.
pub fn try_load<M: Module>(
    module: M,
    values: impl FnMut(&str) -> Option<TensorData>,
) -> Result<M, ShapeMismatch> {
    let mismatch = None;
    let mut walk = Walk(Path::default(), Loader { values, mismatch });
    let module = module.map(&mut walk);
    walk.1.mismatch.map_or(Ok(module), Err)
}

struct Loader<F> {
    values: F,
    mismatch: Option<ShapeMismatch>,
}

impl<F: FnMut(&str) -> Option<TensorData>> ModuleMapper for Walk<Loader<F>> {
    follow_the_path!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let key = self.0.key();
        let Some(data) = (self.1.values)(&key) else {
            return param;
        };
        let (mut expected, actual) = (param.lazy_shape().to_vec(), data.shape().to_vec());
        let loaded = (actual.len() == D).then(|| {
            let tensor = Tensor::from_data(data, (&param.lazy_device(), DType::F32));
            param.clone().transform_for_load(tensor, param.id)
        });
        let loaded = loaded.filter(|loaded| {
            // Burn's column-major `Linear` transposes what it loads, and its lazy shape depends on
            // whether it is initialized. The shape that it saves does not.
            if loaded.lazy_shape().to_vec() != actual {
                expected = param.transform_for_save().lazy_shape().to_vec();
            }
            actual == expected
        });
        loaded.unwrap_or_else(|| {
            self.1.mismatch.get_or_insert(ShapeMismatch {
                key,
                expected,
                actual,
            });
            param
        })
    }
}
