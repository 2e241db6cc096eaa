//! What a run writes down about itself, and holds a resume to.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use burn::module::Module;
use serde_json::{Value, json};
use smolder_training::{Length, RunFolder, Step, Task};
use smolder_zoo::Metadata;

use super::course::course;
use super::{Job, Session};
use crate::flags::{Setup, format_shape, size_flag};
use crate::stored_split::{SPLIT_FILE, serialize_for_weights};
use crate::weights::{Description, TOKENIZER};

impl Session<'_> {
    /// The part of a run's description that does not depend on its task.
    pub fn describe(
        &self,
        setup: &Setup,
        batch_size: NonZeroUsize,
        fingerprints: [u32; 2],
        samples: [usize; 2],
    ) -> Description {
        Description {
            model: self.entry().name.to_owned(),
            sizes: setup.sizes,
            shape: setup.stored_shape(),
            flip: None,
            classes: Vec::new(),
            labels: Vec::new(),
            preprocessing: None,
            unet: None,
            scan_preprocessing: None,
            case_format: smolder_datasets::CaseFormat::format_1(),
            batch_size,
            seed: self.flags.step.seed,
            fingerprints,
            spot_checks: Vec::new(),
            skipped: 0,
            position_count: None,
            samples,
        }
    }

    /// What `run.json` holds.
    pub(super) fn record<M: Module, T: Task<M>, V>(
        &mut self,
        step: &Step<M, T>,
        job: &Job<V>,
        length: Length,
        rate: f64,
        samples_per_step: usize,
    ) -> Result<Value> {
        let (flags, settings, run) = (self.flags, &mut self.settings, &job.description);
        settings.settle(
            size_flag(flags.step.model.task),
            format_shape(&run.input_shape(flags.step.model.axes)),
        );
        settings.settle("batch-size", run.batch_size.to_string());
        settings.settle("lr", rate.to_string());
        settings.settle(
            "weight-decay",
            step.config().optimizer.weight_decay.to_string(),
        );
        settings.settle("augment", format!("{:?}", job.augment).to_lowercase());
        if let Length::Epochs(epochs) = length {
            settings.settle("epochs", epochs.to_string());
        }
        let paths = [
            ("data", Some(&flags.data)),
            ("val-data", flags.layout.val_data.as_ref()),
            ("masks", flags.layout.masks.as_ref()),
            ("weights", flags.start.weights.as_ref()),
            ("tokenizer", flags.tokenizer.as_ref()),
        ];
        for (name, path) in paths {
            if let Some(path) = path.filter(|path| path.exists()) {
                settings.settle(name, std::path::absolute(path)?);
            }
        }
        let mut record = json!(run);
        record["flags"] = settings.stored();
        record["ranks"] = json!(step.ranks().count());
        record["samples_per_step"] = json!(samples_per_step);
        record["memory"] = course(step);
        Ok(record)
    }

    /// The resumed run's folder, or a new one.
    pub(super) fn folder<V>(&mut self, job: &Job<V>, record: &Value) -> Result<RunFolder> {
        let mut folder = match self.resumed.take() {
            Some(folder) => {
                let stored = RunFolder::settings(&self.flags.out)?;
                if let Some(change) = describe_model_change(&stored, &job.description) {
                    let data_path = self.data().display();
                    bail!("--resume: the data in {data_path} has changed: {change}");
                }
                folder
            }
            None => RunFolder::create(&self.flags.out, record)?,
        };
        folder.attach(SPLIT_FILE, &job.split.to_bytes())?;
        folder.set_weights_metadata(&Metadata {
            split: serialize_for_weights(&job.split),
            ..job.description.to_metadata(job.tokenizer.as_ref())
        })?;
        if let Some(tokenizer) = &job.tokenizer {
            folder.attach(TOKENIZER, &tokenizer.to_bytes())?;
        }
        Ok(folder)
    }
}

/// Describes a change in the data that gives the model's inputs or outputs another meaning.
fn describe_model_change(stored: &Description, current: &Description) -> Option<String> {
    let find_only_in = |first: &Description, second: &Description| {
        let mut classes = first.classes.iter();
        classes.find(|name| !second.classes.contains(name)).cloned()
    };
    let changes = [
        find_only_in(current, stored).map(|class| format!("the class `{class}` is new")),
        find_only_in(stored, current).map(|class| format!("the class `{class}` is gone")),
        (stored.classes != current.classes).then(|| "its classes are in another order".into()),
        (stored.sizes != current.sizes || stored.labels != current.labels)
            .then(|| "it has other channels, labels or tokens".to_owned()),
    ];
    changes.into_iter().flatten().next()
}
