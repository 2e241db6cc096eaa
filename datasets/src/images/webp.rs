//! Animated WebP files.

/// Marks the first frame, if there is one, as not to be blended. libwebp never blends it, and
/// blending it onto the empty canvas would lose the colour of its transparent pixels.
pub(super) fn unblend_first_frame(bytes: &mut [u8]) {
    const FIRST_CHUNK: usize = 12;
    const FRAME_FLAGS: usize = 23;
    const DO_NOT_BLEND: u8 = 2;
    let mut start = FIRST_CHUNK;
    while let Some(chunk) = bytes.get_mut(start..=start + FRAME_FLAGS) {
        if chunk.starts_with(b"ANMF") {
            chunk[FRAME_FLAGS] |= DO_NOT_BLEND;
            return;
        }
        let length = u32::from_le_bytes([chunk[4], chunk[5], chunk[6], chunk[7]]);
        start += 8 + (length as usize).next_multiple_of(2);
    }
}
