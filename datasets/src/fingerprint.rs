//! Tells one data set from another, wherever each is stored.

/// A checksum that is the same in every build, so that a run can store it.
pub(crate) fn fingerprint<B: AsRef<[u8]>>(parts: impl IntoIterator<Item = B>) -> u32 {
    let mut sum = flate2::Crc::new();
    parts.into_iter().for_each(|part| sum.update(part.as_ref()));
    sum.sum()
}
