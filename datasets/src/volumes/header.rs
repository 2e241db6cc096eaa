//! NIfTI headers of both versions. The `nifti` crate knows only the first, so the second is
//! translated, and a mask's header is its image's with a few fields replaced.

use std::array::from_fn;
use std::io::{self, Read};

use nifti::{Endianness, NiftiHeader, NiftiType};

use super::geometry::Geometry;

/// The most values of a file, over all its channels.
pub(super) const MAX_VALUES: u64 = 1_000_000_000;

/// A version's length, and the places of the fields that a mask replaces.
struct Version {
    length: usize,
    /// The bytes of an integer in `dim`.
    integer: usize,
    /// The bytes of a real number.
    real: usize,
    dim: usize,
    /// `bitpix` follows.
    datatype: usize,
    /// `scl_slope` and `scl_inter` follow.
    vox_offset: usize,
    /// `cal_min` follows.
    cal_max: usize,
    intent_code: usize,
}

const FIRST: Version = Version {
    length: 348,
    integer: 2,
    real: 4,
    dim: 40,
    datatype: 70,
    vox_offset: 108,
    cal_max: 124,
    intent_code: 68,
};
const SECOND: Version = Version {
    length: 540,
    integer: 8,
    real: 8,
    dim: 16,
    datatype: 12,
    vox_offset: 168,
    cal_max: 192,
    intent_code: 504,
};

#[derive(Clone)]
pub(super) struct Header {
    bytes: Vec<u8>,
    pub fields: NiftiHeader,
    pub geometry: Geometry,
    /// All axes after the third, as one.
    pub channels: usize,
}

impl Header {
    /// Reads up to the first voxel.
    pub(super) fn read(source: &mut impl Read) -> io::Result<Self> {
        let mut bytes = vec![0; FIRST.length];
        source.read_exact(&mut bytes)?;
        let fields = if bytes[4..8] == *b"n+2\0" {
            bytes.resize(SECOND.length, 0);
            source.read_exact(&mut bytes[FIRST.length..])?;
            second_version(&bytes)?
        } else {
            let fields = NiftiHeader::from_reader(&bytes[..]).ok();
            fields
                .filter(|fields| fields.magic == *b"n+1\0")
                .ok_or_else(|| io::Error::other("not a NIfTI volume"))?
        };
        let dims = fields
            .dim
            .get(1..=usize::from(fields.dim[0]))
            .unwrap_or_default();
        let values = dims
            .iter()
            .fold(1u64, |values, &dim| values.saturating_mul(dim.into()));
        if dims.is_empty() || !(1..=MAX_VALUES).contains(&values) {
            return Err(too_large(dims));
        }
        // Old files leave the offset at zero.
        let gap = (fields.vox_offset as u64)
            .saturating_sub(bytes.len() as u64)
            .max(4);
        io::copy(&mut source.take(gap), &mut io::sink())?;
        Ok(Self {
            geometry: Geometry::new(
                &fields,
                from_fn(|i| dims.get(i).map_or(1, |&dim| dim.into())),
            ),
            channels: dims.iter().skip(3).map(|&dim| usize::from(dim)).product(),
            bytes,
            fields,
        })
    }

    /// All that comes before the voxels of a mask on this grid, in this byte order.
    pub(super) fn for_mask(&self, datatype: NiftiType) -> Vec<u8> {
        let first = self.bytes.len() == FIRST.length;
        let version = if first { FIRST } else { SECOND };
        let Version {
            length,
            integer,
            real,
            dim,
            ..
        } = version;
        let mut bytes = self.bytes.clone();
        bytes.resize(length + 4, 0);
        let mut put = |at: usize, width: usize, value: i64| {
            bytes.splice(at..at + width, self.integer(value, width));
        };
        let bits = |value: f32| {
            if first {
                value.to_bits().into()
            } else {
                f64::from(value).to_bits() as i64
            }
        };
        put(dim, integer, self.fields.dim[0].min(3).into());
        (4..8).for_each(|axis| put(dim + axis * integer, integer, 1));
        put(version.datatype, 2, datatype as i64);
        put(version.datatype + 2, 2, 8 * datatype.size_of() as i64);
        put(
            version.vox_offset,
            real,
            if first { bits(352.0) } else { 544 },
        );
        put(version.vox_offset + real, real, bits(1.0));
        for at in [
            version.vox_offset + 2 * real,
            version.cal_max,
            version.cal_max + real,
        ] {
            put(at, real, 0);
        }
        put(version.intent_code, if first { 2 } else { 4 }, 0);
        bytes
    }

    /// The low `width` bytes of `value`, in this file's byte order.
    pub(super) fn integer(&self, value: i64, width: usize) -> Vec<u8> {
        match self.fields.endianness {
            Endianness::Little => value.to_le_bytes()[..width].to_vec(),
            Endianness::Big => value.to_be_bytes()[8 - width..].to_vec(),
        }
    }
}

/// The fields of a NIfTI-2 header that say what the voxels are and where they lie.
fn second_version(bytes: &[u8]) -> io::Result<NiftiHeader> {
    let order = if bytes[0] == 0 {
        Endianness::Big
    } else {
        Endianness::Little
    };
    let bits = |at: usize, width: usize| {
        let field = bytes[at..at + width].iter();
        let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        if order == Endianness::Big {
            field.fold(0, push)
        } else {
            field.rfold(0, push)
        }
    };
    let real = |at: usize, index: usize| f64::from_bits(bits(at + 8 * index, 8)) as f32;
    let dim: [u64; 8] = from_fn(|i| bits(SECOND.dim + 8 * i, 8));
    let used = &dim[1..=dim[0].min(7) as usize];
    if used.iter().any(|&dim| dim > u16::MAX.into()) {
        return Err(too_large(used));
    }
    let [
        quatern_b,
        quatern_c,
        quatern_d,
        quatern_x,
        quatern_y,
        quatern_z,
    ] = from_fn(|i| real(352, i));
    let [srow_x, srow_y, srow_z] = from_fn(|row| from_fn(|i| real(400, 4 * row + i)));
    Ok(NiftiHeader {
        endianness: order,
        datatype: bits(SECOND.datatype, 2) as i16,
        dim: dim.map(|dim| dim as u16),
        pixdim: from_fn(|i| real(104, i)),
        vox_offset: bits(SECOND.vox_offset, 8) as f32,
        scl_slope: real(SECOND.vox_offset, 1),
        scl_inter: real(SECOND.vox_offset, 2),
        qform_code: bits(344, 4) as i16,
        sform_code: bits(348, 4) as i16,
        xyzt_units: bits(500, 4) as u8,
        quatern_b,
        quatern_c,
        quatern_d,
        quatern_x,
        quatern_y,
        quatern_z,
        srow_x,
        srow_y,
        srow_z,
        ..NiftiHeader::default()
    })
}

fn too_large(dims: &[impl std::fmt::Debug]) -> io::Error {
    let limit = MAX_VALUES / 1_000_000;
    io::Error::other(format!(
        "the shape {dims:?} is empty, over {limit} million voxels, or over 65,535 along an axis"
    ))
}
