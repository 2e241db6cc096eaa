//! Matches the rows of a classification or segmentation head to another list of classes.

use burn::tensor::TensorData;

use super::Metadata;

/// Returns, for each class of `target`, its row in the head that `source` describes. Segmentation
/// classes match by label, and others by name. `None` if either side does not identify its classes.
pub(crate) fn match_rows(source: &Metadata, target: &Metadata) -> Option<Vec<Option<usize>>> {
    match target.labels.is_empty() {
        true => match_identifiers(&source.classes, &target.classes),
        false => match_identifiers(&source.labels, &target.labels),
    }
}

fn match_identifiers<T: Ord>(source: &[T], target: &[T]) -> Option<Vec<Option<usize>>> {
    if source.is_empty() || target.is_empty() {
        return None;
    }
    if source == target {
        return Some((0..source.len()).map(Some).collect());
    }
    // A name with several rows, as ImageNet's "crane" has, identifies none of them.
    let mut rows = std::collections::BTreeMap::new();
    for (row, identifier) in source.iter().enumerate() {
        (rows.entry(identifier))
            .and_modify(|earlier| *earlier = None)
            .or_insert(Some(row));
    }
    Some(target.iter().map(|it| *rows.get(it)?).collect())
}

/// Returns `initial` with each row `i` replaced by row `rows[i]` of `source`, where there is one.
pub(super) fn copy_rows(
    initial: TensorData,
    source: &TensorData,
    rows: &[Option<usize>],
) -> TensorData {
    let shape = initial.shape().to_vec();
    let row_length: usize = shape[1..].iter().product();
    let [mut values, source] = [&initial, source].map(|it| it.iter().collect::<Vec<f32>>());
    for (values, row) in values.chunks_mut(row_length).zip(rows) {
        if let Some(loaded) = row.and_then(|row| source.chunks(row_length).nth(row)) {
            values.copy_from_slice(loaded);
        }
    }
    TensorData::new(values, shape)
}
