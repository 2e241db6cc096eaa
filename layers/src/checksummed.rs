//! Safetensors files with a format version, a checksum and JSON metadata.
//!
//! All three are in the `smolder` entry of the header's `__metadata__`, which other readers ignore.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Deref;
use std::path::Path;

use burn::tensor::{BoolStore, DType, TensorData};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// In format 1, the metadata of a weights file is always null.
const FORMAT: u32 = 2;
const KEY: &str = "smolder";

/// Tensors with their keys.
pub type Views<'a> = Vec<(String, TensorView<'a>)>;

/// Why a file was rejected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is truncated or malformed, or its checksum does not match.
    #[error("it is damaged ({0})")]
    Damaged(String),
    /// The file has a format version that is not supported.
    #[error("its format is {0}, and this version of Smolder reads 1 to {FORMAT}: use a newer one")]
    UnknownFormat(u32),
}

impl Error {
    fn from_cause(cause: impl Display) -> Self {
        Self::Damaged(cause.to_string())
    }
}

/// The `smolder` entry of a safetensors header.
#[derive(Serialize, Deserialize)]
pub struct Header {
    format: u32,
    /// JSON text, so that the checksum does not depend on a serializer.
    #[serde(rename = "notes")]
    metadata: String,
    /// Of `metadata`, then of each key and its data in key order.
    crc32c: u32,
}

impl Header {
    /// Returns the entry in a safetensors `header`, or `None` if it has none.
    pub fn find(header: &Metadata) -> Result<Option<Self>, Error> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let Some(json) = header.metadata().as_ref().and_then(|map| map.get(KEY)) else {
            return Ok(None);
        };
        match serde_json::from_str(json).map_err(Error::from_cause)? {
            Version { format: 1..=FORMAT } => serde_json::from_str(json).map_err(Error::from_cause),
            Version { format } => Err(Error::UnknownFormat(format)),
        }
    }

    /// Deserializes the metadata, without verifying the checksum.
    pub fn parse_metadata<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(&self.metadata).map_err(Error::from_cause)
    }

    /// Compares the stored checksum with that of the metadata and the file's `views`.
    pub fn verify(&self, views: &Views) -> Result<(), Error> {
        let sorted: BTreeMap<_, _> = views.iter().map(|(key, view)| (key, view)).collect();
        let checksum = (sorted.into_iter()).fold(
            crc32c::crc32c(self.metadata.as_bytes()),
            |checksum, (key, view)| append_tensor(checksum, key, view.data()),
        );
        match checksum == self.crc32c {
            true => Ok(()),
            false => Err(Error::from_cause("its checksum is wrong")),
        }
    }
}

fn append_tensor(checksum: u32, key: &str, data: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c_append(checksum, key.as_bytes()), data)
}

/// A tensor to [`write()`], whose data need not be in memory until it is read.
pub trait TensorSource {
    /// Returns the element type and the shape.
    fn describe(&self) -> (DType, Vec<usize>);

    /// Returns the elements in row-major order. It is called twice: for the checksum, then for the file.
    fn read_bytes(&self) -> io::Result<impl Deref<Target = [u8]>>;
}

impl TensorSource for TensorData {
    fn describe(&self) -> (DType, Vec<usize>) {
        (self.dtype(), self.shape().to_vec())
    }

    fn read_bytes(&self) -> io::Result<impl Deref<Target = [u8]>> {
        Ok(self.as_bytes())
    }
}

fn convert_dtype(dtype: DType) -> io::Result<Dtype> {
    Ok(match dtype {
        DType::F64 => Dtype::F64,
        DType::F32 | DType::Flex32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I16 => Dtype::I16,
        DType::I8 => Dtype::I8,
        DType::U64 => Dtype::U64,
        DType::U32 | DType::Bool(BoolStore::U32) => Dtype::U32,
        DType::U16 => Dtype::U16,
        DType::U8 | DType::Bool(BoolStore::U8) => Dtype::U8,
        DType::Bool(BoolStore::Native) => Dtype::BOOL,
        DType::QFloat(_) => return Err(io::Error::other("safetensors has no quantized dtype")),
    })
}

/// Writes `tensors` and `metadata` to `file`, holding one tensor's data at a time.
///
/// Equal arguments give identical bytes, which the `safetensors` crate does not guarantee: it
/// writes `__metadata__` in hash order.
pub fn write(
    file: &Path,
    tensors: &BTreeMap<String, impl TensorSource>,
    metadata: &impl Serialize,
) -> io::Result<()> {
    #[derive(Serialize)]
    struct FileHeader<'a> {
        __metadata__: BTreeMap<&'a str, String>,
        #[serde(flatten)]
        tensors: BTreeMap<&'a String, TensorInfo>,
    }
    let metadata = serde_json::to_string(metadata)?;
    let (mut checksum, mut layout) = (crc32c::crc32c(metadata.as_bytes()), Vec::new());
    for (key, tensor) in tensors {
        let ((dtype, shape), data) = (tensor.describe(), tensor.read_bytes()?);
        checksum = append_tensor(checksum, key, &data);
        layout.push((key, convert_dtype(dtype)?, shape, data.len()));
    }
    // Wider dtypes come first, so that every tensor is aligned.
    layout.sort_by_key(|&(_, dtype, ..)| std::cmp::Reverse(dtype));
    let infos = layout
        .iter()
        .scan(0, |offset, (key, dtype, shape, length)| {
            let start = std::mem::replace(offset, *offset + length);
            let info = TensorInfo {
                dtype: *dtype,
                shape: shape.clone(),
                data_offsets: (start, *offset),
            };
            Some((*key, info))
        });
    let entry = serde_json::to_string(&Header {
        format: FORMAT,
        metadata,
        crc32c: checksum,
    })?;
    let mut header = serde_json::to_vec(&FileHeader {
        // transformers checks `format` in a file that has `__metadata__`.
        __metadata__: [("format", "pt".to_owned()), (KEY, entry)].into(),
        tensors: infos.collect(),
    })?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut writer = BufWriter::new(File::create(file)?);
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    for (key, ..) in layout {
        writer.write_all(&tensors[key].read_bytes()?)?;
    }
    writer.flush()
}

/// Returns the tensors and the metadata in the `bytes` of a file, after verifying its checksum.
pub fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<(Views<'_>, T), Error> {
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(Error::from_cause)?;
    let header = Header::find(&header)?.ok_or_else(|| Error::from_cause("it has no checksum"))?;
    let tensors = SafeTensors::deserialize(bytes).map_err(Error::from_cause)?;
    let views = tensors.tensors();
    header.verify(&views)?;
    Ok((views, header.parse_metadata()?))
}
