//! The value of `--image-size` and `--patch-size`.

use super::values::LARGEST_SIDE;

/// One side for all axes, or the side of each axis, outermost first.
#[derive(Clone)]
pub(super) struct Shape(pub Vec<usize>);

pub(super) fn parse_shape(text: &str) -> Result<Shape, String> {
    let parse_side = |side: &str| side.parse().ok().filter(|n| (1..=LARGEST_SIDE).contains(n));
    let sides: Option<Vec<_>> = text.split(['x', 'X', '×']).map(parse_side).collect();
    sides.map(Shape).ok_or_else(|| {
        format!("expected a number from 1 to {LARGEST_SIDE}, or one for each axis, such as 64x256")
    })
}

/// Returns whether all sides are equal.
pub fn is_isotropic(shape: &[usize]) -> bool {
    shape.iter().all(|side| *side == shape[0])
}

/// Formats `shape` as the flags take it: `48` for a square or a cube, and otherwise `64x256`.
pub fn format_shape(shape: &[usize]) -> String {
    let sides = if is_isotropic(shape) {
        &shape[..1]
    } else {
        shape
    };
    Vec::from_iter(sides.iter().map(usize::to_string)).join("x")
}
