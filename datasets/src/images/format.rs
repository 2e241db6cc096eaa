//! What names and bytes reveal about a picture file without a decoder.

use std::path::Path;

use image::ImageFormat;

/// Extensions of pictures beyond those that [`ImageFormat`] knows. Most cannot be decoded, and
/// are here so that they are refused and not taken for stray files.
const MORE_EXTENSIONS: &[&str] = &[
    "arw", "cr2", "cr3", "dcm", "dib", "dng", "heic", "heif", "hif", "j2k", "jp2", "jpe", "jxl",
    "mpo", "nef", "orf", "pcx", "psd", "raf", "rw2", "svg",
];

/// Whether the extension of `path` is a picture's, supported or not.
pub(super) fn has_picture_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        let is = |other: &&str| extension.eq_ignore_ascii_case(other);
        ImageFormat::from_extension(extension).is_some() || MORE_EXTENSIONS.iter().any(is)
    })
}

/// Whether a file that starts with `head` is surely a picture, supported or not.
pub(super) fn has_picture_signature(head: &[u8]) -> bool {
    match image::guess_format(head) {
        // Their signatures are so short that a note can start with one: "BMW", "P1".
        Ok(ImageFormat::Bmp | ImageFormat::Pnm | ImageFormat::Ico | ImageFormat::Dds) => false,
        Ok(_) => true,
        Err(_) => matches!(
            head.get(4..12),
            Some(
                b"ftypavis"
                    | b"ftypheic"
                    | b"ftypheix"
                    | b"ftypmif1"
                    | b"jP  \r\n\x87\n"
                    | b"JXL \r\n\x87\n"
            )
        ),
    }
}
