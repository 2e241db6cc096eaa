//! Writes a mask for each picture or volume.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use smolder_datasets::{Case, Problem};
use smolder_training::{Error, Segmentation};
use smolder_zoo::UNet;

use super::{Flags, Results};
use crate::flags::naming_the_flag;
use crate::weights::Trained;

pub(super) fn run<const D: usize, const L: usize>(
    flags: &Flags,
    trained: &Trained,
    model: UNet<D>,
    files: &[PathBuf],
    results: &mut Results,
) -> Result<()> {
    let folder = flags
        .out
        .as_ref()
        .context("--out is missing: name a folder for the masks")?;
    let run = &trained.description;
    let (format, preprocessing) = (&run.case_format, run.parse_scan_preprocessing()?);
    let files = &format.group_channel_files(files);
    let mut sources = HashMap::new();
    for file in files {
        let mask = folder.join(format.get_mask_name(file));
        ensure!(
            mask.symlink_metadata().is_err(),
            "--out: {} exists, and a mask never replaces a file",
            mask.display()
        );
        if let Some(other) = sources.insert(mask, file) {
            bail!(
                "{} and {} would have one mask: predict them into two folders",
                other.display(),
                file.display()
            );
        }
    }
    let window = run.sliding_window(flags.inference.batch_size(run.batch_size)?);
    let mut step = flags.inference.step(
        model,
        Segmentation::<_, D, L> {
            forward: UNet::forward,
        },
    )?;
    for file in files {
        let case = match Case::read_with(file, format, &preprocessing) {
            Ok(case) => case,
            Err(error) => {
                results.problems.push(error.into());
                continue;
            }
        };
        match window.predict(&mut step, &case) {
            // The case does not fit the model, as with another number of channels.
            Err(Error::Data(cause)) => results.problems.push(Problem {
                file: file.clone(),
                message: cause.to_string(),
                fatal: true,
            }),
            prediction => {
                let classes = prediction.map_err(naming_the_flag)?.classes;
                let mask = case.write_mask(&classes, &run.labels, folder)?;
                let mask = mask.display().to_string();
                results.push(
                    json!({ "file": file.to_string_lossy(), "mask": mask }),
                    [mask],
                );
            }
        }
    }
    Ok(())
}
