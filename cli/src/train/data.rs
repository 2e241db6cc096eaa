//! Opens a run's data, with the split that it resumes, inherits or creates.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use smolder_datasets::{
    ImageData, SegmentationData, SegmentationOptions, Split, SplitMode, SplitSummary, TextData,
    Tokenizer,
};
use smolder_training::RunFolder;

use super::Session;
use crate::output::note;
use crate::stored_split::{SPLIT_FILE, SplitSource};
use crate::weights::Description;
use crate::{pictures, ranks};

const MAX_PRINTED_CLASSES: usize = 20;

impl Session<'_> {
    pub fn open_images(&self) -> Result<ImageData> {
        let flags = self.flags;
        let options = flags
            .layout
            .to_image_options(flags.step.seed, flags.skip_bad);
        let images = self.open_data(|mode| pictures::open(self.data(), &options, mode))?;
        note(format_args!("data: {}", images.layout));
        print_classes(&images.classes);
        print_summary(&images.summary, "image(s)");
        Ok(images)
    }

    pub fn open_cases(&self) -> Result<SegmentationData> {
        let flags = self.flags;
        let stored = (flags
            .resume
            .as_deref()
            .map(RunFolder::settings::<Description>))
        .transpose()?;
        let options = SegmentationOptions {
            format: stored.map(|run| run.case_format),
            ..(flags.layout).to_segmentation_options(flags.step.seed, flags.skip_bad)
        };
        let cases =
            self.open_data(|mode| Ok(SegmentationData::open_split(self.data(), &options, mode)?))?;
        let validation = match &options.val_data {
            Some(path) => path.display().to_string(),
            None if cases.held_out => "a fifth of the cases, selected by the seed".to_owned(),
            None => "the data's own validation split".to_owned(),
        };
        note(format_args!(
            "data: images with masks; validation on {validation}"
        ));
        if let Some(text) = cases.format.describe() {
            note(format_args!("data: {text}"));
        }
        print_classes(&cases.names);
        print_summary(&cases.summary, "case(s)");
        Ok(cases)
    }

    pub fn open_text(&self, tokenizer: Option<Tokenizer>) -> Result<TextData> {
        let options = (self.flags.layout).to_text_options(tokenizer, self.flags.skip_bad);
        let text = self.open_data(|mode| Ok(TextData::open_split(self.data(), &options, mode)?))?;
        note(format_args!("data: {}", text.layout));
        print_summary(&text.summary, "character(s)");
        Ok(text)
    }

    fn open_data<D>(&self, open: impl FnOnce(SplitMode) -> Result<D>) -> Result<D> {
        // A run that was killed before it stored its split has not trained yet.
        let has_split = |run: &&Path| self.has_state || run.join(SPLIT_FILE).exists();
        if let Some(run) = self.flags.resume.as_deref().filter(has_split) {
            let stored = SplitSource::open(run)?.load_for_resume(self.data())?;
            return open(SplitMode::Resume(&stored));
        }
        let parent = self.load_parent_split().context("--weights")?;
        open(parent.as_ref().map_or(SplitMode::New, SplitMode::Inherit))
    }

    /// Returns the split of the run that wrote `--weights`: from its directory if that is known,
    /// and else from the metadata of the file.
    fn load_parent_split(&self) -> Result<Option<Split>> {
        let Some(weights) = self.flags.start.weights.as_deref() else {
            return Ok(None);
        };
        let is_run_file = |name: &&str| weights.ends_with(name);
        let run_directory = match [RunFolder::LATEST, RunFolder::BEST].iter().any(is_run_file) {
            true => weights.parent().unwrap_or(weights),
            false => weights,
        };
        let Ok(source) = SplitSource::open(run_directory) else {
            let json = (weights.exists().then(|| self.open_start()).transpose()?)
                .and_then(|start| start.metadata.split);
            return Ok(json
                .map(|json| Split::from_bytes(json.as_bytes()))
                .transpose()?);
        };
        let split = source.load_for_exclusion(self.data(), self.flags.layout.val_data.as_deref())?.with_context(|| {
            format!(
                "{} has no {SPLIT_FILE} and its data has changed, so its training samples cannot \
                 be kept out of validation. To accept that, export the run and pass that file",
                run_directory.display()
            )
        })?;
        Ok(Some(split))
    }

    /// Adds the files that failed to decode to the stored split, so that a resume accepts their
    /// repair. The trainer must have closed the run.
    pub(super) fn record_unreadable(&self, split: &Split, files: &[PathBuf]) -> Result<()> {
        if files.is_empty() || !ranks::current().leads() {
            return Ok(());
        }
        let mut split = split.clone();
        if split.record_unreadable(self.data(), files.iter().map(PathBuf::as_path)) {
            RunFolder::resume(&self.flags.out)?.attach(SPLIT_FILE, &split.to_bytes())?;
        }
        Ok(())
    }
}

fn print_classes(names: &[String]) {
    let (printed, omitted) = names.split_at(names.len().min(MAX_PRINTED_CLASSES));
    let suffix = match omitted.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    note(format_args!("classes: `{}`{suffix}", printed.join("`, `")));
}

fn print_summary(summary: &SplitSummary, unit: &str) {
    if summary.excluded_count > 0 {
        note(format_args!(
            "data: {} validation {unit} left out, since the model is trained on the same content",
            summary.excluded_count
        ));
    }
    if let Some(first) = summary.repaired.first() {
        note(format_args!(
            "data: {} {unit} changed and taken as repaired, such as {first}",
            summary.repaired.len()
        ));
    }
}
