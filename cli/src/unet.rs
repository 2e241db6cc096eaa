//! The U-Net architecture that `train` chooses, and that `plan` and `bench` choose on request.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use smolder_zoo::{Entry, Task, UNetLayout};

use crate::flags::Setup;

/// Returns the default of `train --batch-size` for a U-Net with `axes`.
pub fn get_default_batch_size(axes: usize) -> usize {
    if axes == 3 { 2 } else { 8 }
}

/// Returns the layout for patches of `shape`. `--batch-size auto` counts as the default batch size,
/// so that the architecture never depends on the free memory.
pub fn plan_layout(setup: &Setup, shape: &[usize], spacing: &[f32]) -> UNetLayout {
    let default = get_default_batch_size(shape.len());
    UNetLayout::plan(
        shape,
        spacing,
        setup.batch_size.map_or(default, NonZeroUsize::get),
    )
}

/// Describes the levels, strides and normalization of a U-Net with `axes`.
pub fn describe_layout(layout: Option<UNetLayout>, axes: usize) -> String {
    let Some(layout) = layout else {
        return "4 levels with strides of 2, BatchNorm".to_owned();
    };
    let format_level = |strides: &[usize; 3]| format!(" {}", join_axes(&strides[3 - axes..]));
    let strides: String = layout.strides().iter().map(format_level).collect();
    let norm = match layout.instance_norm {
        true => "instance norm",
        false => "BatchNorm",
    };
    match layout.widths().len() {
        1 => format!("1 level, {norm}"),
        level_count => format!("{level_count} levels with strides{strides}, {norm}"),
    }
}

/// Joins one value for each axis as in `1x2x2`.
pub fn join_axes(values: &[impl ToString]) -> String {
    Vec::from_iter(values.iter().map(ToString::to_string)).join("x")
}

#[derive(clap::Args)]
pub struct SpacingFlag {
    /// Build the U-Net that train chooses for this voxel spacing [default: 4 levels with BatchNorm]
    #[arg(long, value_name = "HxW|DxHxW", value_parser = parse_spacing)]
    spacing: Option<Spacing>,
}

#[derive(Clone)]
struct Spacing(Vec<f32>);

fn parse_spacing(text: &str) -> Result<Spacing, &'static str> {
    let parse_step = |step: &str| {
        step.parse()
            .ok()
            .filter(|step: &f32| step.is_normal() && *step > 0.0)
    };
    let steps: Option<_> = text.split(['x', 'X', '×']).map(parse_step).collect();
    steps
        .map(Spacing)
        .ok_or("expected a positive number for each axis, such as 3x0.8x0.8")
}

impl SpacingFlag {
    /// Returns the layout that the flag selects for `entry`, if it is given.
    pub fn plan_layout(&self, entry: &Entry, setup: &Setup) -> Result<Option<UNetLayout>> {
        let Some(Spacing(spacing)) = &self.spacing else {
            return Ok(None);
        };
        let (name, axes) = (entry.name, entry.axes);
        ensure!(
            entry.task == Task::Segmentation,
            "--spacing: {name} is not a U-Net"
        );
        ensure!(
            spacing.len() == axes,
            "--spacing has {} axes, but {name} has {axes}",
            spacing.len()
        );
        Ok(Some(plan_layout(setup, &setup.shape, spacing)))
    }
}
