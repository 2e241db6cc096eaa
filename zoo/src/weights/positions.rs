//! Reconciles the position embeddings in a file with those of the model that loads them.

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{DType, Tensor, TensorData};
use smolder_layers::keys;

use super::{Metadata, Tensors, transformers};
use crate::families::vit::PATCH;

pub(super) const GPT_TABLE: &str = "wpe.weight";
pub(super) const VIT_TABLE: &str = "pos_embed";

/// Gives a GPT's position table as many rows as the one in `tensors`, if that has more, so that
/// loading discards none. The new table is zero until it is loaded.
pub(super) fn extend_gpt_table<M: Module>(model: M, tensors: &Tensors) -> M {
    match tensors.get(GPT_TABLE).map(|table| &table.shape()[..]) {
        Some(&[row_count, width]) => model.map(&mut TableExtender {
            path: keys::Path::default(),
            row_count,
            width,
        }),
        _ => model,
    }
}

struct TableExtender {
    path: keys::Path,
    row_count: usize,
    width: usize,
}

impl ModuleMapper for TableExtender {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_shorter = matches!(
            param.lazy_shape()[..],
            [row_count, width] if row_count < self.row_count && width == self.width
        );
        if !is_shorter || self.path.key() != GPT_TABLE {
            return param;
        }
        let (id, device) = (param.id, param.lazy_device());
        let zeros = Tensor::zeros([self.row_count, self.width], (&device, DType::F32));
        param.transform_for_load(zeros, id)
    }
}

/// Returns the square grid that has `token_count` tokens with the class token.
fn infer_square_grid(token_count: usize) -> Option<[usize; 2]> {
    let side = token_count.checked_sub(1)?.isqrt();
    (side > 0 && side * side + 1 == token_count).then_some([side; 2])
}

/// Resamples a ViT's position embeddings to the `expected` shape. Any other tensor, and a grid that
/// is not square, is returned unchanged.
pub(super) fn resize_vit_table(key: &str, data: TensorData, expected: &[usize]) -> TensorData {
    let grids = match (key, &data.shape()[..], expected) {
        (VIT_TABLE, &[1, from, _], &[1, to, _]) => {
            infer_square_grid(from).zip(infer_square_grid(to))
        }
        _ => None,
    };
    match grids {
        Some((from, to)) => resize_grid(data, from, to),
        None => data,
    }
}

/// Resamples a ViT's position embeddings from the input shape of `source` to that of `target`. The
/// number of tokens does not determine a grid that is not square.
pub(crate) fn resize_vit_grid(tensors: Tensors, source: &Metadata, target: &Metadata) -> Tensors {
    if source.shape.is_none() && target.shape.is_none() {
        return tensors;
    }
    let compute_grid = |shape: &[usize]| Some(shape.as_array::<2>()?.map(|side| side / PATCH));
    let mut tensors = transformers::import(tensors);
    if let Some(table) = tensors.get_mut(VIT_TABLE)
        && let &[1, token_count, _] = &table.shape()[..]
        && let Some(from) =
            (source.shape.as_deref()).map_or_else(|| infer_square_grid(token_count), compute_grid)
        && let Some(to) = compute_grid(&target.input_shape(2))
        && from[0] * from[1] + 1 == token_count
    {
        *table = resize_grid(table.clone(), from, to);
    }
    tensors
}

/// Keeps the class token, and resamples the `[rows, columns]` grid behind it as timm does.
fn resize_grid(table: TensorData, from: [usize; 2], to: [usize; 2]) -> TensorData {
    let hidden_size = table.shape()[2];
    if from == to || hidden_size == 0 {
        return table;
    }
    let tokens: Vec<f32> = table.iter().collect();
    let (class_token, grid) = tokens.split_at(hidden_size);
    let rows = resample(grid, from[1] * hidden_size, to[0]);
    let columns = rows
        .chunks(from[1] * hidden_size)
        .flat_map(|row| resample(row, hidden_size, to[1]));
    let values = class_token.iter().copied().chain(columns).collect();
    TensorData::new(values, [1, 1 + to[0] * to[1], hidden_size])
}

/// Antialiased bicubic resampling of a list of items, each `length` values long, to `count` items.
fn resample(items: &[f32], length: usize, count: usize) -> Vec<f32> {
    let scale = (items.len() / length) as f32 / count as f32;
    let mut resampled = vec![0.0; count * length];
    for (index, sums) in resampled.chunks_mut(length).enumerate() {
        let centre = (index as f32 + 0.5) * scale;
        let weight =
            |source: usize| keys_cubic((source as f32 + 0.5 - centre).abs() / scale.max(1.0));
        let total: f32 = (0..items.len() / length).map(weight).sum();
        for (source, item) in items.chunks(length).enumerate() {
            let share = weight(source) / total;
            sums.iter_mut()
                .zip(item)
                .for_each(|(sum, value)| *sum += share * value);
        }
    }
    resampled
}

/// Keys' kernel with a = −0.5.
fn keys_cubic(x: f32) -> f32 {
    match x {
        ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        1.0..2.0 => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}
