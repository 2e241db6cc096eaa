//! The German Traffic Sign Recognition Benchmark: class folders of video frames. The frames of a
//! track show one sign, so they must stay on one side of a split.

use std::path::Path;

use crate::images::set::Sample;

/// Whether the files are named as GTSRB names them, or have its `GT-CLASS.csv` beside them.
pub(in crate::images) fn is_gtsrb(samples: &[Sample]) -> bool {
    let has_table = |sample: &Sample| {
        let folder = sample.file().parent()?;
        let table = format!("GT-{}.csv", folder.file_name()?.display());
        Some(folder.join(table).is_file())
    };
    // Most and not all, so that a stray copy of a frame changes nothing.
    let frames = samples.iter().filter(|sample| is_frame(sample.file()));
    samples.first().and_then(has_table) == Some(true) || 2 * frames.count() > samples.len()
}

/// `TRACK_FRAME.ppm`, or `CLASS_TRACK_FRAME.png` as Kaggle's copy has it.
fn is_frame(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    let shape = || (name.iter()).map(|&b| if b.is_ascii_digit() { b'0' } else { b | 0x20 });
    ["00000_00000.ppm", "00000_00000_00000.png"]
        .iter()
        .any(|pattern| shape().eq(pattern.bytes().map(|b| b | 0x20)))
}

/// What the frames of one track have in common: all of the path but the frame's number.
pub(in crate::images) fn track(file: &Path) -> (Option<&Path>, &[u8]) {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    let end = name.iter().rposition(|&byte| byte == b'_');
    (file.parent(), &name[..end.unwrap_or(name.len())])
}
