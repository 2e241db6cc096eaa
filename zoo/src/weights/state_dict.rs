//! Finds a model's weights among all the tensors of a checkpoint.

use std::collections::BTreeMap;

/// PyTorch's batch counter, which has no effect on a norm with a momentum.
pub(super) const BATCH_COUNTER: &str = "num_batches_tracked";

/// Key suffixes of buffers that are not weights: counters and GPT-2's attention masks.
const IGNORED_BUFFERS: [&str; 4] = [
    BATCH_COUNTER,
    "n_averaged",
    ".attn.bias",
    ".attn.masked_bias",
];

/// Where training scripts nest the weights, beside the optimizer state. The first match wins, in
/// the order of timm's `load_state_dict`, which prefers averaged weights.
const CONTAINERS: [&str; 5] = [
    "state_dict_ema.",
    "model_ema.",
    "state_dict.",
    "model_state_dict.",
    "model.",
];

/// Key segments that `DistributedDataParallel` and `torch.compile` insert.
const WRAPPERS: [&str; 2] = ["module", "_orig_mod"];

/// Returns the weights and running statistics among `tensors`, under the unwrapped model's keys.
pub(super) fn select<T>(tensors: BTreeMap<String, T>) -> BTreeMap<String, T> {
    let unwrap_key = |key: &str| {
        let segments = key.split('.').filter(|name| !WRAPPERS.contains(name));
        segments.collect::<Vec<_>>().join(".")
    };
    let mut tensors: BTreeMap<_, _> = tensors
        .into_iter()
        .filter(|(key, _)| !IGNORED_BUFFERS.iter().any(|end| key.ends_with(end)))
        .map(|(key, tensor)| (unwrap_key(&key), tensor))
        .collect();
    // Containers nest: a Lightning checkpoint has `state_dict.model.`.
    for container in CONTAINERS {
        if tensors.keys().any(|key| key.starts_with(container)) {
            tensors = tensors
                .into_iter()
                .filter_map(|(key, tensor)| Some((key.strip_prefix(container)?.to_owned(), tensor)))
                .collect();
        }
    }
    tensors
}
