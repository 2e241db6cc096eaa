//! Reads safetensors and PyTorch files, and writes safetensors.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::Path;

use burn::tensor::{DType, TensorData};
use safetensors::{Dtype, SafeTensors};
use smolder_layers::checksummed;

use super::{Metadata, Shapes, Tensors, pytorch, state_dict};
use crate::Error;

/// Larger than any of the zoo's models, in f64.
pub(super) const MAX_WEIGHTS_BYTES: u64 = 4 << 30;
/// For a JSON file beside the weights. Published tokenizers reach about 40 MiB.
const MAX_JSON_BYTES: u64 = 256 << 20;

/// What a weights file declares, without its tensor data.
pub(super) struct Header {
    pub shapes: Shapes,
    /// Present if Smolder wrote the file, unless it is an export from before format 2.
    pub smolder: Option<checksummed::Header>,
}

pub(super) fn unreadable(file: &Path, cause: impl Display) -> Error {
    Error::Unreadable {
        file: file.to_owned(),
        cause: cause.to_string(),
    }
}

pub(crate) fn unwritable(file: &Path, cause: impl Display) -> Error {
    Error::Unwritable {
        file: file.to_owned(),
        cause: cause.to_string(),
    }
}

fn damaged(file: &Path, cause: impl Display) -> Error {
    unreadable(
        file,
        format_args!("it is damaged, or in neither safetensors nor PyTorch format ({cause})"),
    )
}

/// Checks the file type first, since opening a pipe would block until it has a writer.
fn open(file: &Path, max_bytes: u64) -> Result<File, Error> {
    let opened = file.metadata().and_then(|found| match found {
        _ if !found.is_file() => Err(io::Error::other("it is not a file")),
        _ if found.len() > max_bytes => Err(io::Error::other(format!(
            "its size exceeds the limit of {} MiB",
            max_bytes >> 20
        ))),
        _ => File::open(file),
    });
    opened.map_err(|cause| unreadable(file, cause))
}

fn read_to_end(mut reader: impl Read, file: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let result = reader.read_to_end(&mut bytes);
    result.map_err(|cause| unreadable(file, cause))?;
    Ok(bytes)
}

/// Returns the text of a JSON file beside the weights, or `None` if it does not exist.
pub(super) fn read_optional_text(file: &Path) -> Result<Option<String>, Error> {
    if !file.exists() {
        return Ok(None);
    }
    let bytes = read_to_end(open(file, MAX_JSON_BYTES)?, file)?;
    let text = str::from_utf8(&bytes).map_err(|cause| unreadable(file, cause))?;
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}

fn is_pytorch(file: &Path) -> Result<bool, Error> {
    let reader = open(file, MAX_WEIGHTS_BYTES)?.take(pytorch::SIGNATURE_BYTES);
    Ok(pytorch::has_signature(&read_to_end(reader, file)?))
}

/// Reads only the header. The parser in `safetensors` needs the whole file.
pub(super) fn read_header(file: &Path) -> Result<Header, Error> {
    if is_pytorch(file)? {
        return Ok(Header {
            shapes: pytorch::read_shapes(file)?,
            smolder: None,
        });
    }
    let mut reader = BufReader::new(open(file, MAX_WEIGHTS_BYTES)?);
    let mut length = [0; 8];
    (reader.read_exact(&mut length)).map_err(|cause| damaged(file, cause))?;
    let header = serde_json::from_reader(reader.take(u64::from_le_bytes(length)));
    let header: safetensors::tensor::Metadata = header.map_err(|cause| damaged(file, cause))?;
    let shapes = (header.tensors().into_iter()).map(|(key, info)| (key, info.shape.clone()));
    Ok(Header {
        shapes: state_dict::select(shapes.collect()),
        smolder: checksummed::Header::find(&header).map_err(|cause| unreadable(file, cause))?,
    })
}

/// Returns every weight and running statistic in `file`, in f32.
pub(crate) fn read_tensors(file: &Path) -> Result<Tensors, Error> {
    match is_pytorch(file)? {
        true => pytorch::read_tensors(file),
        false => parse_safetensors(read_to_end(open(file, MAX_WEIGHTS_BYTES)?, file)?, file),
    }
}

/// As [`read_tensors`], for the `bytes` of a safetensors file. Verifies its checksum if it has one.
pub(crate) fn parse_safetensors(bytes: Vec<u8>, file: &Path) -> Result<Tensors, Error> {
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(|cause| damaged(file, cause))?;
    let parsed = SafeTensors::deserialize(&bytes).map_err(|cause| damaged(file, cause))?;
    let views = parsed.tensors();
    checksummed::Header::find(&header)
        .and_then(|smolder| smolder.map_or(Ok(()), |smolder| smolder.verify(&views)))
        .map_err(|cause| unreadable(file, cause))?;
    let views = state_dict::select(BTreeMap::from_iter(views));
    let tensors = views.into_iter().map(|(key, view)| {
        let dtype = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F64 => DType::F64,
            other => return Err(reject_dtype(file, &key, other)),
        };
        let data = TensorData::from_bytes_vec(view.data().to_vec(), view.shape().to_vec(), dtype);
        convert_to_f32(file, key, data)
    });
    tensors.collect()
}

pub(super) fn reject_dtype(file: &Path, key: &str, dtype: impl std::fmt::Debug) -> Error {
    unreadable(
        file,
        format_args!("{key} holds {dtype:?}, which is no type for weights"),
    )
}

/// Converts float `data`, and rejects NaN and infinity.
pub(super) fn convert_to_f32(
    file: &Path,
    key: String,
    data: TensorData,
) -> Result<(String, TensorData), Error> {
    let data = data.convert::<f32>();
    if !data.iter::<f32>().all(f32::is_finite) {
        let cause = format_args!("{key} holds a value that is not finite");
        return Err(unreadable(file, cause));
    }
    Ok((key, data))
}

/// Replaces `file` atomically.
pub(super) fn write(file: &Path, tensors: &Tensors, metadata: &Metadata) -> Result<(), Error> {
    let temporary = file.with_added_extension(format!("{}.part", std::process::id()));
    checksummed::write(&temporary, tensors, metadata)
        .and_then(|()| fs::rename(&temporary, file))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
        .map_err(|cause| unwritable(file, cause))
}
