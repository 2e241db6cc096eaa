//! Channels and axes of segmentation images: TIFF bands and pages, channel files, 2D NIfTI, alpha.

use std::fs;
use std::path::Path;

use burn_dataset::Dataset;
use image::{GrayImage, ImageFormat, Luma, Rgba, RgbaImage};
use tempfile::tempdir;

use super::volumes::{Volume, all, decathlon, write};
use super::{assert_fails, encode};
use crate::{Case, CaseFormat, ScanPreprocessing, SegmentationData, SegmentationOptions};

/// Of each 4×2 page.
const PIXEL_COUNT: usize = 8;

/// A TIFF tag with its values.
type Field = (u16, &'static [u16]);

const RGB: Field = (262, &[2]);

/// Lays out a little-endian TIFF from the standard. Each page is its `[bands, 2, 4]` 16-bit samples,
/// and `tags` replace the defaults, which describe interleaved gray bands.
fn create_tiff(pages: &[Vec<u16>], tags: &[Field]) -> Vec<u8> {
    let to_bytes = |words: &[u16]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let (mut bytes, mut link) = (b"II*\0\0\0\0\0".to_vec(), 4);
    for samples in pages {
        let band_count = samples.len() / PIXEL_COUNT;
        let strip_count = if tags.contains(&(284, &[2])) {
            band_count
        } else {
            1
        };
        let (start, strip_size) = (bytes.len(), 2 * samples.len() / strip_count);
        let interleave = |index| samples[index % band_count * PIXEL_COUNT + index / band_count];
        bytes.extend(match strip_count {
            1 => to_bytes(&(0..samples.len()).map(interleave).collect::<Vec<_>>()),
            _ => to_bytes(samples),
        });
        let offsets = (0..strip_count).map(|strip| (start + strip * strip_size) as u16);
        let mut fields = std::collections::BTreeMap::from([
            (256, vec![4]),
            (257, vec![2]),
            (258, vec![16; band_count]),
            (262, vec![1]),
            (273, offsets.collect()),
            (277, vec![band_count as u16]),
            (278, vec![2]),
            (279, vec![strip_size as u16; strip_count]),
        ]);
        fields.extend(tags.iter().map(|&(tag, values)| (tag, values.to_vec())));
        let mut directory = vec![fields.len() as u16];
        for (tag, values) in fields {
            let inline = match values[..] {
                [only] => [only, 0],
                [first, second] => [first, second],
                _ => [bytes.len() as u16, 0],
            };
            bytes.extend(to_bytes(&values));
            directory.extend([tag, 3, values.len() as u16, 0, inline[0], inline[1]]);
        }
        let offset = bytes.len() as u32;
        bytes[link..link + 4].copy_from_slice(&offset.to_le_bytes());
        bytes.extend(to_bytes(&directory));
        link = bytes.len();
        bytes.extend([0; 4]);
    }
    bytes
}

/// A plane whose only bright pixel is at `offset`.
fn create_plane(offset: usize) -> Vec<u16> {
    (0..PIXEL_COUNT)
        .map(|index| if index == offset { 200 } else { 10 })
        .collect()
}

/// Returns the offset of the brightest pixel in each run of [`PIXEL_COUNT`] values.
fn find_peaks(case: &Case) -> Vec<usize> {
    let find_peak = |plane: &[f32]| (0..PIXEL_COUNT).max_by(|&a, &b| plane[a].total_cmp(&plane[b]));
    case.values()
        .chunks(PIXEL_COUNT)
        .filter_map(find_peak)
        .collect()
}

fn read_format_1(file: &Path) -> Case {
    Case::read_with(file, &CaseFormat::format_1(), &ScanPreprocessing::default()).unwrap()
}

#[test]
fn each_tiff_band_is_a_channel() {
    let root = tempdir().unwrap();
    let file = root.path().join("tile.tif");
    let variants: [(usize, &[Field]); 7] = [
        (4, &[RGB, (338, &[0])]),
        // Declared as alpha, which is the default of common writers.
        (4, &[RGB, (338, &[2])]),
        (5, &[RGB, (338, &[0, 0]), (284, &[2])]),
        (2, &[(338, &[0])]),
        (3, &[]),
        (6, &[(338, &[0; 5])]),
        (6, &[(284, &[2]), (339, &[2; 6])]),
    ];
    for (band_count, tags) in variants {
        let samples = (0..band_count).flat_map(create_plane).collect();
        write(&file, create_tiff(&[samples], tags));
        let case = Case::read(&file).unwrap();
        assert_eq!(case.shape(), [2, 4]);
        assert_eq!(find_peaks(&case), Vec::from_iter(0..band_count), "{tags:?}");
    }
    write(
        &file,
        create_tiff(&[(0..4).flat_map(create_plane).collect()], variants[0].1),
    );
    assert_eq!(find_peaks(&read_format_1(&file)), [0, 1, 2]);
}

#[test]
fn tiff_pages_are_the_slices_of_a_volume() {
    let root = tempdir().unwrap();
    let (image, output_directory) = (root.path().join("images/a.tif"), root.path().join("out"));
    write(&image, create_tiff(&[5, 1, 3].map(create_plane), &[]));
    let mask_pages = [0, 1, 300].map(|label| vec![label; PIXEL_COUNT]);
    write(
        &root.path().join("masks/a.tif"),
        create_tiff(&mask_pages, &[]),
    );
    let data = all(root.path());
    assert_eq!(
        (data.axes, data.channels, &data.labels[..]),
        (3, 1, &[0, 1, 300][..])
    );
    let case = data.val.get(0).unwrap();
    assert_eq!(
        (case.shape(), find_peaks(&case)),
        (&[3, 2, 4][..], vec![5, 1, 3])
    );
    assert_eq!(read_format_1(&image).shape(), [2, 4]);

    let file = case.write_mask(case.classes().unwrap(), &data.labels, &output_directory);
    assert_eq!(file.unwrap(), output_directory.join("a.tif"));
    let file = fs::File::open(output_directory.join("a.tif")).unwrap();
    let mut decoder = tiff::decoder::Decoder::new(file).unwrap();
    for (index, expected) in mask_pages.iter().enumerate() {
        decoder.seek_to_image(index).unwrap();
        let actual = decoder.read_image().unwrap();
        assert!(matches!(actual, tiff::decoder::DecodingResult::U16(page) if page == *expected));
    }
    // `NewSubfileType` marks the later pages as overviews.
    write(
        &image,
        create_tiff(&[5, 1].map(create_plane), &[(254, &[1])]),
    );
    assert_eq!(Case::read(&image).unwrap().shape(), [2, 4]);
}

#[test]
fn imagej_pages_are_interleaved_channels() {
    let root = tempdir().unwrap();
    let file = root.path().join("cells.tif");
    let mut encoder = tiff::encoder::TiffEncoder::new(fs::File::create(&file).unwrap()).unwrap();
    for page in 0..4 {
        let mut image = encoder
            .new_image::<tiff::encoder::colortype::Gray16>(4, 2)
            .unwrap();
        let description = "ImageJ=1.54f\nimages=4\nchannels=2\nslices=2\n";
        (image
            .encoder()
            .write_tag(tiff::tags::Tag::ImageDescription, description))
        .unwrap();
        image.write_data(&create_plane(page)).unwrap();
    }
    let case = Case::read(&file).unwrap();
    assert_eq!((case.channels(), find_peaks(&case)), (2, vec![0, 2, 1, 3]));
}

#[test]
fn a_black_shape_on_transparency_stays_visible() {
    let root = tempdir().unwrap();
    let file = root.path().join("sketch.png");
    let image = RgbaImage::from_fn(4, 2, |x, y| {
        Rgba([0, 0, 0, if (x, y) == (2, 1) { 0 } else { 255 }])
    });
    write(&file, encode(image, ImageFormat::Png));
    assert_eq!(find_peaks(&Case::read(&file).unwrap()), [6; 3]);
    assert!(
        read_format_1(&file)
            .values()
            .iter()
            .all(|&value| value == 0.0)
    );

    let alpha = (0..PIXEL_COUNT).map(|offset| if offset == 6 { 0 } else { u16::MAX });
    let samples = [0; 3 * PIXEL_COUNT].into_iter().chain(alpha).collect();
    write(&file, create_tiff(&[samples], &[RGB, (338, &[2])]));
    assert_eq!(find_peaks(&Case::read(&file).unwrap()), [6; 3]);
}

fn create_peak_volume(dims: [usize; 3], offset: usize) -> Volume {
    let mut volume = Volume::new(dims, |_| 0.0);
    volume.values = create_plane(offset).into_iter().map(f32::from).collect();
    volume
}

#[test]
fn channel_files_are_joined_in_order() {
    let layouts = [
        ("imagesTr/c#_0000", "imagesTr/c#_0001", "labelsTr/c#"),
        ("c#/c#_flair", "c#/c#_t1", "c#/c#_seg"),
        ("c#/t1", "c#/t2", "c#/seg"),
    ];
    for (first, second, mask) in layouts {
        let root = tempdir().unwrap();
        let get_path = |name: &str, case: usize| {
            root.path()
                .join(name.replace('#', &case.to_string()) + ".nii")
        };
        // The cases differ only in their second channel, and so are no duplicates.
        for case in 0..5 {
            for (name, offset) in [(first, 7), (second, case), (mask, 0)] {
                create_peak_volume([2, 2, 2], offset).write(&get_path(name, case));
            }
        }
        let open = || SegmentationData::open(root.path(), &SegmentationOptions::default());
        let data = open().unwrap();
        assert_eq!((data.channels, data.train.len(), data.val.len()), (2, 4, 1));
        assert_eq!(find_peaks(&all(root.path()).val.get(3).unwrap()), [7, 3]);

        let inputs = [get_path(second, 3), get_path(first, 3)];
        assert_eq!(data.format.group_channel_files(&inputs), inputs[1..]);
        let case = Case::read_with(&inputs[1], &data.format, &ScanPreprocessing::default());
        assert_eq!(find_peaks(&case.unwrap()), [7, 3]);
        assert_eq!(data.format.get_mask_name(&inputs[1]), Path::new("c3.nii"));

        create_peak_volume([4, 2, 1], 0).write(&inputs[0]);
        assert_fails(open(), &["differs from"]);
        fs::remove_file(&inputs[0]).unwrap();
        assert_fails(open(), &["c3", "1 channel"]);
    }
}

#[test]
fn numbered_frames_with_their_own_masks_are_not_channels() {
    let root = tempdir().unwrap();
    for (frame, directory) in [0, 1]
        .into_iter()
        .flat_map(|frame| [(frame, "images"), (frame, "masks")])
    {
        let image = GrayImage::from_fn(4, 2, |x, _| Luma([u8::from(x == frame)]));
        let file = root
            .path()
            .join(format!("{directory}/video_000{frame}.png"));
        write(&file, encode(image, ImageFormat::Png));
    }
    let data = all(root.path());
    assert_eq!((data.val.len(), data.channels), (2, 3));
}

#[test]
fn a_nifti_file_of_one_slice_has_two_axes() {
    for dims in [vec![4, 2], vec![4, 2, 1], vec![4, 1, 2], vec![1, 4, 2]] {
        let root = tempdir().unwrap();
        let mut slice = create_peak_volume([4, 2, 1], 6);
        slice.dims = dims;
        let [image, mask] = ["images/a.nii", "masks/a.nii"].map(|name| root.path().join(name));
        slice.write(&image);
        slice.write(&mask);
        let data = all(root.path());
        let case = data.val.get(0).unwrap();
        assert_eq!(
            (data.axes, case.shape(), find_peaks(&case)),
            (2, &[2, 4][..], vec![6])
        );
        assert_eq!(read_format_1(&image).shape().len(), 3);

        let file = case.write_mask(
            case.classes().unwrap(),
            &data.labels,
            &root.path().join("out"),
        );
        let [actual, expected] = [file.unwrap(), mask].map(|file| fs::read(file).unwrap());
        // The rank and the axes in the header, and the voxels.
        let dim_range = 40..42 + 2 * slice.dims.len();
        assert_eq!(actual[dim_range.clone()], expected[dim_range]);
        assert_eq!(actual[352..], [10, 10, 10, 10, 10, 10, 200, 10]);
    }
}

#[test]
fn one_slice_among_volumes_is_a_volume() {
    let all_dims = [[2, 2, 2], [4, 2, 1], [2, 2, 2]];
    let root =
        decathlon(all_dims.map(|dims| [0, 1].map(|offset| create_peak_volume(dims, offset))));
    assert_eq!(all(root.path()).val.get(1).unwrap().shape(), [1, 2, 4]);
}
