//! NIfTI files to voxels, and masks to NIfTI files.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use nifti::NiftiType;

use super::header::Header;
use super::voxels;
use crate::Error;

/// Voxels that are read at a time.
const BLOCK: usize = 1 << 16;

/// Whether the name of `path` is a NIfTI file's.
pub(super) fn is_nifti(path: &Path) -> bool {
    let name = path.as_os_str().as_encoded_bytes().to_ascii_lowercase();
    name.ends_with(b".nii") || name.ends_with(b".nii.gz")
}

pub(super) fn read_header(path: &Path) -> Result<Header, Error> {
    Header::read(&mut open(path)?).map_err(|cause| explain(path, cause))
}

/// Reads the voxels in the file's order, scaled as its header says, and passes each to `convert`.
pub(super) fn read<T>(
    path: &Path,
    mut convert: impl FnMut(f64) -> Result<T, String>,
) -> Result<(Header, Vec<T>), Error> {
    let mut source = open(path)?;
    let mut read = || {
        let header = Header::read(&mut source)?;
        let fields = &header.fields;
        let datatype = fields.data_type().map_err(io::Error::other)?;
        // A slope of zero or NaN means that there is no scaling.
        let [slope, intercept] = match fields.scl_slope.is_normal() {
            true => [fields.scl_slope, fields.scl_inter].map(f64::from),
            false => [1.0, 0.0],
        };
        let count = header.channels * voxels(header.geometry.size());
        // It grows with what the file holds, whatever the header promises.
        let mut values = Vec::new();
        let mut block = Vec::new();
        while values.len() < count {
            block.resize(BLOCK.min(count - values.len()) * datatype.size_of(), 0);
            source.read_exact(&mut block)?;
            for raw in block.chunks_exact(datatype.size_of()) {
                let value: f64 = (datatype.read_primitive_value(raw, fields.endianness, 0.0, 0.0))
                    .map_err(|_| {
                        io::Error::other(format!("voxels of type {datatype:?} are not supported"))
                    })?;
                values.push(convert(value * slope + intercept).map_err(io::Error::other)?);
            }
        }
        values.shrink_to_fit();
        // A compressed file's checksum is only compared at its end.
        source.by_ref().take(1).read_to_end(&mut block)?;
        Ok((header, values))
    };
    read().map_err(|cause| explain(path, cause))
}

/// The file of a mask on the grid of `header`, whose held voxels are indices into `labels`.
pub(super) fn encode(
    header: &Header,
    classes: &[u8],
    labels: &[i64],
    compress: bool,
) -> io::Result<Vec<u8>> {
    let all = |fits: fn(i64) -> bool| labels.iter().copied().all(fits);
    let datatype = match () {
        () if all(|label| u8::try_from(label).is_ok()) => NiftiType::Uint8,
        () if all(|label| i16::try_from(label).is_ok()) => NiftiType::Int16,
        () if all(|label| i32::try_from(label).is_ok()) => NiftiType::Int32,
        () => NiftiType::Int64,
    };
    let stored: Vec<_> = labels
        .iter()
        .map(|&label| header.integer(label, datatype.size_of()))
        .collect();
    let mut bytes = header.for_mask(datatype);
    bytes.extend(
        header
            .geometry
            .store(classes)
            .into_iter()
            .flat_map(|class| &stored[usize::from(class)]),
    );
    if !compress {
        return Ok(bytes);
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&bytes)?;
    encoder.finish()
}

/// Compression goes by content, since browsers unpack a download and keep its name.
fn open(path: &Path) -> Result<Box<dyn Read>, Error> {
    let io = |cause| Error::io(path, cause);
    let mut file = BufReader::new(File::open(path).map_err(io)?);
    match file.fill_buf().map_err(io)? {
        [] => Err(Error::decode(path, "the file is empty")),
        [0x1f, 0x8b, ..] => Ok(Box::new(MultiGzDecoder::new(file))),
        _ => Ok(Box::new(file)),
    }
}

fn explain(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::UnexpectedEof => Error::decode(path, "the file is truncated"),
        _ => Error::decode(path, cause),
    }
}
