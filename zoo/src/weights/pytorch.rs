//! Files of `torch.save`, read through burn-store, which executes nothing in the pickle.

use std::collections::BTreeMap;
use std::path::Path;

use burn_store::bridge;
use burn_store::pytorch_reader::{PytorchReader, Tensor};

use super::file::{MAX_WEIGHTS_BYTES, convert_to_f32, reject_dtype, unreadable};
use super::{Shapes, Tensors, state_dict};
use crate::Error;

const TAR_MAGIC_OFFSET: usize = 257;
/// The length of the prefix that [`has_signature`] inspects.
pub(super) const SIGNATURE_BYTES: u64 = TAR_MAGIC_OFFSET as u64 + 5;

/// Whether a file that begins with `prefix` is a ZIP archive (PyTorch 1.6 and later), a pickle
/// stream or a TAR archive (the two earlier formats).
pub(super) fn has_signature(prefix: &[u8]) -> bool {
    // A safetensors file begins with a length, whose low bytes may equal either signature.
    let is_safetensors = prefix.get(4..9) == Some(b"\0\0\0\0{");
    let is_tar = prefix.get(TAR_MAGIC_OFFSET..) == Some(b"ustar");
    !is_safetensors && (prefix.starts_with(b"PK") || prefix.starts_with(b"\x80") || is_tar)
}

/// Returns the model's tensors, with their data not yet read.
fn open_state_dict(file: &Path) -> Result<BTreeMap<String, Tensor>, Error> {
    let reader = PytorchReader::new(file).map_err(|cause| {
        unreadable(
            file,
            format_args!("it is damaged, or not a PyTorch checkpoint ({cause})"),
        )
    })?;
    let tensors = state_dict::select(reader.into_tensors().into_iter().collect());
    if tensors.is_empty() {
        return Err(unreadable(file, "the checkpoint holds no tensors"));
    }
    // A view with a stride of zero can be far larger than the file.
    let byte_count: u64 = tensors.values().map(|it| it.byte_len() as u64).sum();
    if byte_count > MAX_WEIGHTS_BYTES {
        let limit = MAX_WEIGHTS_BYTES >> 20;
        let cause = format_args!("its tensors exceed the limit of {limit} MiB");
        return Err(unreadable(file, cause));
    }
    Ok(tensors)
}

pub(super) fn read_shapes(file: &Path) -> Result<Shapes, Error> {
    let tensors = open_state_dict(file)?.into_iter();
    Ok(tensors
        .map(|(key, tensor)| (key, tensor.shape().to_vec()))
        .collect())
}

pub(super) fn read_tensors(file: &Path) -> Result<Tensors, Error> {
    let tensors = open_state_dict(file)?.into_iter().map(|(key, tensor)| {
        let data = bridge::into_data(bridge::from_pytorch(tensor));
        let data = data.map_err(|cause| unreadable(file, cause))?;
        match data.dtype().is_float() {
            true => convert_to_f32(file, key, data),
            false => Err(reject_dtype(file, &key, data.dtype())),
        }
    });
    tensors.collect()
}
