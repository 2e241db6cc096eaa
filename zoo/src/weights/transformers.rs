//! Between the zoo's keys and those of Hugging Face transformers.

use std::collections::BTreeMap;

use burn::tensor::TensorData;

use super::Tensors;

/// Their prefix and ours, where `#` is a block's number.
type Renaming = [(&'static str, &'static str)];

const GPT: &Renaming = &[
    ("h.#.ln_1.", "blocks.#.norm1."),
    ("h.#.attn.c_attn.", "blocks.#.attn.qkv."),
    ("h.#.attn.c_proj.", "blocks.#.attn.proj."),
    ("h.#.ln_2.", "blocks.#.norm2."),
    ("h.#.mlp.c_fc.", "blocks.#.mlp.fc1."),
    ("h.#.mlp.c_proj.", "blocks.#.mlp.fc2."),
    ("ln_f.", "norm."),
];

const VIT: &Renaming = &[
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.position_embeddings", "pos_embed"),
    (
        "embeddings.patch_embeddings.projection.",
        "patch_embed.proj.",
    ),
    ("encoder.layer.#.layernorm_before.", "blocks.#.norm1."),
    ("encoder.layer.#.attention.attention.", "blocks.#.attn."),
    (
        "encoder.layer.#.attention.output.dense.",
        "blocks.#.attn.proj.",
    ),
    ("encoder.layer.#.layernorm_after.", "blocks.#.norm2."),
    ("encoder.layer.#.intermediate.dense.", "blocks.#.mlp.fc1."),
    ("encoder.layer.#.output.dense.", "blocks.#.mlp.fc2."),
    ("layernorm.", "norm."),
    ("classifier.", "head."),
];

/// `ViTForImageClassification` has this prefix, and the headless `ViTModel` has a pooler instead.
const VIT_PREFIX: &str = "vit.";
const VIT_POOLER: &str = "pooler.";
const GPT_PREFIX: &str = "transformer.";
const GPT_HEAD: &str = "lm_head.weight";

/// Whose keys a file has.
#[derive(Clone, Copy)]
enum Naming {
    Gpt,
    Vit,
    Own,
}

impl Naming {
    fn of<T>(tensors: &BTreeMap<String, T>) -> Self {
        let has = |text| tensors.keys().any(|key| key.contains(text));
        match (has(".c_attn."), has("embeddings.cls_token")) {
            (true, _) => Self::Gpt,
            (_, true) => Self::Vit,
            _ => Self::Own,
        }
    }

    fn own_key(self, key: &str) -> String {
        match self {
            Self::Gpt => rename(
                key.strip_prefix(GPT_PREFIX).unwrap_or(key),
                GPT.iter().copied(),
            ),
            Self::Vit => rename(
                key.strip_prefix(VIT_PREFIX).unwrap_or(key),
                VIT.iter().copied(),
            ),
            Self::Own => key.to_owned(),
        }
    }
}

/// Only renames.
pub(super) fn with_own_keys<T>(tensors: BTreeMap<String, T>) -> BTreeMap<String, T> {
    let naming = Naming::of(&tensors);
    let renamed = tensors.into_iter();
    renamed
        .map(|(key, value)| (naming.own_key(&key), value))
        .collect()
}

/// Leaves a file alone that is not one of theirs.
pub(super) fn import(tensors: Tensors) -> Tensors {
    match (Naming::of(&tensors), with_own_keys(tensors)) {
        (Naming::Gpt, tensors) => import_gpt(tensors),
        (Naming::Vit, tensors) => import_vit(tensors),
        (Naming::Own, tensors) => tensors,
    }
}

fn import_gpt(tensors: Tensors) -> Tensors {
    let turned = tensors.into_iter().map(|(key, data)| turn_dense(key, data));
    let mut tensors: Tensors = turned.collect();
    // An output layer that is not tied stays, and is reported as an extra key.
    if tensors.get(GPT_HEAD) == tensors.get("wte.weight") {
        tensors.remove(GPT_HEAD);
    }
    tensors
}

pub(super) fn export_gpt(tensors: Tensors) -> Tensors {
    let head = tensors
        .get("wte.weight")
        .map(|table| (GPT_HEAD.to_owned(), table.clone()));
    let renamed = tensors.into_iter().map(|(key, data)| {
        let (key, data) = turn_dense(key, data);
        (
            GPT_PREFIX.to_owned() + &rename(&key, GPT.iter().map(|&(theirs, ours)| (ours, theirs))),
            data,
        )
    });
    renamed.chain(head).collect()
}

/// Their GPT-2 stores a dense layer as `[inputs, outputs]`.
fn turn_dense(key: String, data: TensorData) -> (String, TensorData) {
    let (true, &[rows, columns]) = (key.starts_with("blocks."), &data.shape()[..]) else {
        return (key, data);
    };
    let values: Vec<f32> = data.iter().collect();
    let turned = (0..rows * columns).map(|at| values[at % rows * columns + at / rows]);
    (key, TensorData::new(turned.collect(), [columns, rows]))
}

fn import_vit(mut tensors: Tensors) -> Tensors {
    tensors.retain(|key, _| !key.starts_with(VIT_POOLER));
    let queries: Vec<_> = tensors
        .keys()
        .filter(|key| key.contains(".query."))
        .cloned()
        .collect();
    for query in queries {
        let keys = [".query.", ".key.", ".value."].map(|part| query.replace(".query.", part));
        let mut shape = tensors[&query].shape().to_vec();
        // Parts that do not match stay, and are reported.
        let matching = keys.iter().all(|key| {
            tensors
                .get(key)
                .is_some_and(|part| part.shape()[..] == shape)
        });
        if let (true, Some(rows)) = (matching, shape.first_mut()) {
            *rows *= 3;
            let parts: Vec<_> = keys.iter().filter_map(|key| tensors.remove(key)).collect();
            let joined = parts.iter().flat_map(TensorData::iter::<f32>).collect();
            tensors.insert(
                query.replace(".query.", ".qkv."),
                TensorData::new(joined, shape),
            );
        }
    }
    tensors
}

fn rename<'a>(key: &str, mut renaming: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let number = key
        .split('.')
        .find(|part| part.parse::<usize>().is_ok())
        .unwrap_or_default();
    let renamed = renaming.find_map(|(from, to)| {
        Some(to.replace('#', number) + key.strip_prefix(&from.replace('#', number))?)
    });
    renamed.unwrap_or_else(|| key.to_owned())
}
