//! Loads weights strictly, and exports them.

mod channels;
mod config;
pub(crate) mod file;
pub(crate) mod head;
pub(crate) mod metadata;
mod positions;
mod pytorch;
mod sizes;
mod state_dict;
mod transformers;

use std::collections::BTreeMap;
use std::path::Path;

use burn::module::Module;
use burn::tensor::{DType, TensorData};
use smolder_layers::keys;

use crate::{Entry, Error, Task};
pub use metadata::Metadata;
pub(crate) use positions::resize_vit_grid;

/// Tensors by key.
type Tensors = BTreeMap<String, TensorData>;
/// Their shapes by key.
type Shapes = BTreeMap<String, Vec<usize>>;

/// What became of the model's last layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// It was loaded with the rest.
    Loaded,
    /// The file has no head, or one for another number of classes, so the model keeps its own.
    Replaced,
}

/// Loads the `tensors` of `file`. With `head_rows`, row `i` of the model's head is loaded from row
/// `head_rows[i]` of the file's, and keeps its value for `None`.
pub(crate) fn load<M: Module>(
    entry: &Entry,
    model: M,
    tensors: Tensors,
    head_rows: Option<&[Option<usize>]>,
    file: &Path,
) -> Result<(M, Head), Error> {
    let mut tensors = transformers::import(tensors);
    let model = positions::extend_gpt_table(model, &tensors);
    let shapes = keys::shapes(&model);
    let first_conv = channels::find_first_conv(&shapes);
    // A language model's output layer is its token embedding, which cannot be replaced.
    let prefix = format!("{}.", entry.head);
    let is_in_head = |key: &str| entry.task != Task::Language && key.starts_with(&prefix);
    let is_headless = !tensors.keys().any(|key| is_in_head(key));
    let head_weight = tensors.get(&entry.head_weight_key());
    let row_count = head_weight.and_then(|weight| weight.shape().first().copied());

    let (mut fitting, mut other_head) = (Tensors::new(), Tensors::new());
    let (mut problems, mut outcome) = (Vec::new(), Head::Loaded);
    for (key, expected) in &shapes {
        let Some(data) = tensors.remove(key) else {
            match is_headless && is_in_head(key) {
                true => outcome = Head::Replaced,
                false => problems.push(format!("missing: {key}")),
            }
            continue;
        };
        let data = positions::resize_vit_table(key, data, expected);
        let data = channels::adapt_input_conv(key, data, expected, first_conv);
        let actual = data.shape().to_vec();
        let has_class_rows = is_in_head(key)
            && actual.first().copied() == row_count
            && actual.get(1..) == expected.get(1..);
        if has_class_rows && (head_rows.is_some() || actual != *expected) {
            outcome = Head::Replaced;
            other_head.insert(key.clone(), data);
        } else if actual == *expected {
            fitting.insert(key.clone(), data);
        } else {
            problems.push(format!("misshapen: {key} is {actual:?}, not {expected:?}"));
        }
    }
    problems.extend(tensors.keys().map(|key| format!("extra: {key}")));
    if !problems.is_empty() {
        let file = file.to_owned();
        return Err(Error::Mismatch { file, problems });
    }
    let model = keys::load(model, |key| fitting.remove(key));
    let Some(rows) = head_rows else {
        return Ok((model, outcome));
    };
    // Reading initializes each parameter that has no value yet: by now, only those of the head.
    let initial = copy_to_host(&model, |key| other_head.contains_key(key));
    let mut initial = initial.map_err(|cause| file::unreadable(file, cause))?;
    let merge_rows = |key: &str| {
        Some(head::copy_rows(
            initial.remove(key)?,
            &other_head[key],
            rows,
        ))
    };
    Ok((keys::load(model, merge_rows), outcome))
}

fn copy_to_host(
    model: &impl Module,
    is_selected: impl Fn(&str) -> bool,
) -> Result<Tensors, smolder_layers::Error> {
    let tensors = keys::tensors(model).into_iter();
    tensors
        .filter(|(key, _)| is_selected(key))
        .map(|(key, tensor)| Ok((key, tensor.into_raw().dense(DType::F32).into_data()?)))
        .collect()
}

/// Returns the metadata that the shapes of `model` determine.
pub(crate) fn infer_metadata(entry: &Entry, model: &impl Module) -> Metadata {
    let shapes = Shapes::from_iter(keys::shapes(model));
    let mut sizes = sizes::infer_sizes(entry, &shapes, entry.sizes);
    sizes.size = sizes::infer_image_size(&shapes).unwrap_or(sizes.size);
    Metadata::new(entry, sizes)
}

pub(crate) fn export(
    entry: &Entry,
    model: &impl Module,
    metadata: &Metadata,
    file: &Path,
) -> Result<(), Error> {
    let tensors = copy_to_host(model, |_| true);
    let mut tensors = tensors.map_err(|cause| file::unwritable(file, cause))?;
    let counters: Vec<_> = (tensors.keys())
        .filter_map(|key| key.strip_suffix("running_mean"))
        .map(|norm| format!("{norm}{}", state_dict::BATCH_COUNTER))
        .collect();
    let zero = TensorData::new(vec![0i64], [0usize; 0]);
    tensors.extend(counters.into_iter().map(|key| (key, zero.clone())));
    if entry.task == Task::Language {
        tensors = transformers::export_gpt(tensors);
    }
    file::write(file, &tensors, metadata)
}

pub(crate) fn count_parameters(model: &impl Module) -> usize {
    let shapes = keys::shapes(model)
        .into_iter()
        .filter(|(key, _)| !key.contains(".running_"));
    shapes
        .map(|(_, shape)| shape.iter().product::<usize>())
        .sum()
}
