//! Infers from all masks of a data set what their values mean.

use std::collections::{BTreeMap, BTreeSet};

use super::description::Description;
use super::format::{CaseFormat, IgnoreLabel};
use super::mask::{MaskValues, THRESHOLD_HINT, ValueKind};
use super::scan::Mask;
use super::survey::Entry;
use super::{SegmentationOptions, Size};
use crate::Error;

/// The conventional value of unlabeled pixels in 8-bit masks.
const VOID: i64 = 255;

/// The largest deviation from 0 or 255 that counts as compression noise in a binary mask.
const MAX_COMPRESSION_NOISE: i64 = 8;

/// The values of a mask, and how much of it each covers.
#[derive(Clone, Default)]
pub(super) struct MaskSummary {
    pub values: MaskValues,
    /// The pixels of each value.
    pixel_counts: Vec<usize>,
    /// Of those, the pixels whose four neighbors in the slice have the same value.
    interior_counts: Vec<usize>,
}

impl MaskSummary {
    pub(super) fn new(mask: &Mask, [_, _, width]: Size) -> Self {
        let [mut pixel_counts, mut interior_counts] =
            [(); 2].map(|()| vec![0; mask.values.values.len()]);
        let rows: Vec<_> = mask.indices.chunks_exact(width).collect();
        for (y, row) in rows.iter().enumerate() {
            let [above, below] =
                [y.saturating_sub(1), (y + 1).min(rows.len() - 1)].map(|y| rows[y]);
            let mut start = 0;
            for run in row.chunk_by(u8::eq) {
                let (index, end) = (run[0], start + run.len());
                pixel_counts[usize::from(index)] += run.len();
                if run.len() > 2 {
                    let columns = above[start + 1..end - 1]
                        .iter()
                        .zip(&below[start + 1..end - 1]);
                    let interior =
                        columns.filter(|&(&above, &below)| (above == index) & (below == index));
                    interior_counts[usize::from(index)] += interior.count();
                }
                start = end;
            }
        }
        Self {
            values: mask.values.clone(),
            pixel_counts,
            interior_counts,
        }
    }
}

/// Returns the format with which the files are read: the stored one if there is any, with the
/// options and the ignore label of `description` applied.
pub(super) fn create_format(
    options: &SegmentationOptions,
    description: &Description,
) -> Result<CaseFormat, Error> {
    let mut format = options.format.clone().unwrap_or_default();
    if let Some(level) = options.mask_threshold {
        if !(level.is_finite() && level > 0.0) {
            return Err(Error::Invalid(format!(
                "--mask-threshold must be above 0, got {level}"
            )));
        }
        // As in a new run, a threshold makes 255 foreground unless `--ignore-label` names it.
        if format.mask_threshold.is_none() {
            format.ignore_label.take_if(|label| *label == VOID);
        }
        format.mask_threshold = Some(level);
    }
    match options.ignore_label {
        IgnoreLabel::None => format.ignore_label = None,
        IgnoreLabel::Value(value) => format.ignore_label = Some(value),
        IgnoreLabel::Auto => {
            let declared = description
                .get_ignore_label()
                .filter(|&label| may_ignore(label, options));
            format.ignore_label = format.ignore_label.or(declared);
        }
    }
    if let Some(&[0, label]) = options.labels.as_deref()
        && options.mask_threshold.is_some()
        && label != format.get_foreground_label()
    {
        format.foreground_label = Some(label);
    }
    if let (Some(labels), Some(label)) = (&options.labels, format.ignore_label)
        && format.colors.is_empty()
        && labels.contains(&label)
    {
        return Err(Error::Invalid(format!(
            "--ignore-label: {label} is a class of the trained model"
        )));
    }
    Ok(format)
}

/// Whether `label` may become the ignore label by default. A resumed run keeps its decision, and
/// a trained model its classes.
fn may_ignore(label: i64, options: &SegmentationOptions) -> bool {
    let is_unknown = |labels: &Vec<i64>| !labels.contains(&label);
    options.ignore_label == IgnoreLabel::Auto
        && match &options.format {
            Some(format) => !format.is_format_1 && options.labels.as_ref().is_some_and(is_unknown),
            None => options.labels.as_ref().is_none_or(is_unknown),
        }
}

/// Completes `format` from the masks of `entries`: its colors, ignore label and palette.
///
/// # Errors
///
/// If the masks look interpolated, or if 255 could be either the ignore label or the foreground.
pub(super) fn infer_format(
    format: &mut CaseFormat,
    entries: &[Entry],
    options: &SegmentationOptions,
    description: &Description,
) -> Result<(), Error> {
    if format.mask_threshold.is_some() {
        return Ok(());
    }
    let is_new = options.format.is_none();
    if is_new {
        format.colors = list_colors(entries, format.ignore_label);
    }
    let mut ambiguity = Ok(());
    if format.colors.is_empty() {
        if format.ignore_label.is_none()
            && may_ignore(VOID, options)
            && has_void(entries, options, description)
        {
            format.ignore_label = Some(VOID);
            ambiguity = check_void(entries, description);
        }
        if format.ignore_label == Some(VOID)
            && options.ignore_label == IgnoreLabel::Auto
            && !description.label_names.contains_key(&VOID)
        {
            ambiguity = check_split_foreground(entries).and(ambiguity);
        }
        if is_new {
            let palettes = entries
                .iter()
                .rev()
                .flat_map(|entry| entry.mask.values.list_palette(format));
            // The first file with an index determines its color.
            format.palette = palettes.collect::<BTreeMap<_, _>>().into_iter().collect();
        }
    }
    match is_new {
        true => check_interpolation(entries, description).and(ambiguity),
        false => ambiguity,
    }
}

/// Returns the classes' colors if any mask is in color. The background comes first: black, or else
/// the most frequent color.
fn list_colors(entries: &[Entry], ignored_color: Option<i64>) -> Vec<i64> {
    if !entries
        .iter()
        .any(|entry| entry.mask.values.kind == ValueKind::Colors)
    {
        return Vec::new();
    }
    let mut pixel_counts = BTreeMap::new();
    for Entry { mask, .. } in entries {
        let colors = mask.values.to_colors().unwrap_or_default();
        // Low gray levels among color masks are class indices, and are reported as unknown colors.
        let is_index =
            |color: i64| mask.values.kind == ValueKind::Levels && (1..0x20_20_20).contains(&color);
        for (color, count) in colors.into_iter().zip(&mask.pixel_counts) {
            if !is_index(color) && Some(color) != ignored_color {
                *pixel_counts.entry(color).or_insert(0) += count;
            }
        }
    }
    let background = pixel_counts
        .iter()
        .max_by_key(|&(&color, count)| (color == 0, count));
    let mut colors: Vec<_> = pixel_counts.keys().copied().collect();
    colors.sort_by_key(|color| Some(color) != background.map(|(color, _)| color));
    colors
}

/// Whether the masks hold 255, and the other labels are 0 to N with N ≥ 1.
fn has_void(entries: &[Entry], options: &SegmentationOptions, description: &Description) -> bool {
    let mut labels: BTreeSet<_> = entries
        .iter()
        .flat_map(|entry| &entry.mask.values.values)
        .collect();
    let has_255 = labels.remove(&VOID);
    // A 255 that `dataset.json` names is a class, unless the name says otherwise.
    let name = description.label_names.get(&VOID);
    let is_void = name.is_none_or(|name| {
        ["void", "unlabeled", "unlabelled"].contains(&name.to_lowercase().as_str())
    });
    labels.extend(
        description
            .label_names
            .keys()
            .filter(|&&label| label != VOID),
    );
    labels.extend(options.labels.iter().flatten());
    let label_count = labels.len() as i64;
    has_255
        && is_void
        && (2..VOID).contains(&label_count)
        && labels.into_iter().copied().eq(0..label_count)
}

/// Refuses a split whose masks hold only 0 and 255, since ignoring 255 leaves it no foreground.
fn check_split_foreground(entries: &[Entry]) -> Result<(), Error> {
    for is_validation in [false, true] {
        let mut split = entries
            .iter()
            .filter(|entry| entry.pair.val == is_validation);
        let mut values = split.clone().flat_map(|entry| &entry.mask.values.values);
        if values.all(|value| [0, VOID].contains(value))
            && let Some(entry) = split.find(|entry| entry.mask.values.values.contains(&VOID))
        {
            return Err(Error::layout(
                &entry.pair.mask,
                "the masks of this split hold only 0 and 255, but the classes are 0 to N, so all \
                 of their foreground would be ignored. Pass --mask-threshold 1 if every value \
                 above 0 is the same foreground, or --ignore-label 255 if 255 is unlabeled",
            ));
        }
    }
    Ok(())
}

/// Refuses a set of binary masks of which some use 1 and others 255.
fn check_void(entries: &[Entry], description: &Description) -> Result<(), Error> {
    let get_values = |entry: &Entry| entry.mask.values.values.clone();
    let has_1 = entries.iter().any(|entry| get_values(entry).contains(&1));
    let is_binary = |values: Vec<i64>| {
        [1, VOID]
            .iter()
            .any(|&on| values.iter().all(|&v| v == 0 || v == on))
    };
    let is_ambiguous = has_1
        && !description.label_names.contains_key(&VOID)
        && entries.iter().map(get_values).all(is_binary);
    match entries
        .iter()
        .find(|entry| get_values(entry).contains(&VOID))
    {
        Some(entry) if is_ambiguous => Err(Error::layout(
            &entry.pair.mask,
            "this mask has 255 where others have 1, and no mask has both. Pass --mask-threshold 1 \
             if both are foreground, --ignore-label 255 if 255 is unlabeled, or --ignore-label none \
             if it is a class",
        )),
        _ => Ok(()),
    }
}

/// Refuses masks in which most values occur only on the edges of regions, and binary masks with
/// compression noise.
fn check_interpolation(entries: &[Entry], description: &Description) -> Result<(), Error> {
    let mut totals = BTreeMap::new();
    for Entry { mask, .. } in entries {
        let counts = mask.pixel_counts.iter().zip(&mask.interior_counts);
        for (&value, (pixel_count, interior_count)) in mask.values.values.iter().zip(counts) {
            let total = totals.entry(value).or_insert((0, 0));
            *total = (total.0 + pixel_count, total.1 + interior_count);
        }
    }
    // A value is on edges only if under 5% of its pixels are interior.
    let is_on_edges = |value: &i64| {
        let (pixel_count, interior_count) = totals[value];
        20 * interior_count < pixel_count && !description.label_names.contains_key(value)
    };
    let edge_values: BTreeSet<_> = totals.keys().copied().filter(is_on_edges).collect();
    let region_count = totals.len() - edge_values.len();
    // A few thin classes with small labels, such as lane markings, are no sign of interpolation.
    let min_edge_count = if edge_values.last() >= Some(&64) {
        3
    } else {
        16
    };
    let is_interpolated =
        region_count > 0 && edge_values.len() >= min_edge_count.max(region_count + 1);
    // JPEG at its highest quality adds as few as two values, 1 and 254.
    let below_255 = VOID - MAX_COMPRESSION_NOISE..VOID;
    let is_near_binary =
        |value: &i64| (0..=MAX_COMPRESSION_NOISE).contains(value) || below_255.contains(value);
    let is_noisy = totals.contains_key(&VOID)
        && totals
            .keys()
            .all(|value| *value == VOID || is_near_binary(value))
        && edge_values.iter().any(|value| below_255.contains(value));
    if !is_interpolated && !is_noisy {
        return Ok(());
    }
    let count_edge_values = |entry: &&Entry| {
        let values = entry.mask.values.values.iter();
        values.filter(|value| edge_values.contains(value)).count()
    };
    let problem = format!(
        "the masks look interpolated or lossily compressed: {} of their {} values occur only on the \
         edges of regions. Resize masks with nearest-neighbor sampling, or list true labels in \
         dataset.json; {THRESHOLD_HINT}, such as --mask-threshold 128",
        edge_values.len(),
        totals.len()
    );
    let worst_entry = entries.iter().max_by_key(count_edge_values);
    worst_entry.map_or(Ok(()), |entry| {
        Err(Error::layout(&entry.pair.mask, problem))
    })
}
