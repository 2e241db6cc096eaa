//! The file that a run goes on from: a step's tensors and counters.

use std::io;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use smolder_layers::checksummed;

use super::damaged;
use crate::event::Record;
use crate::step::{Counters, Saved};

#[derive(Serialize, Deserialize)]
struct Notes {
    counters: Counters,
    record: Record,
}

pub(super) fn write(
    file: &Path,
    Saved { tensors, counters }: Saved,
    record: Record,
) -> io::Result<()> {
    checksummed::write(file, &tensors, &Notes { counters, record })
}

/// The state, and how the evaluations up to it compare.
pub(super) fn read(bytes: &[u8]) -> Result<(Saved, Record), String> {
    let (views, Notes { counters, record }) =
        checksummed::read(bytes).map_err(|error| error.to_string())?;
    let tensors = views.into_iter().map(|(key, view)| {
        let dtype = match view.dtype() {
            Dtype::U32 => DType::U32,
            Dtype::F32 => DType::F32,
            other => return Err(damaged(format!("{key} holds {other}"))),
        };
        Ok((
            key,
            TensorData::from_bytes_vec(view.data().to_vec(), view.shape().to_vec(), dtype),
        ))
    });
    let tensors = tensors.collect::<Result<_, _>>()?;
    Ok((Saved { tensors, counters }, record))
}
