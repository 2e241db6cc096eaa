//! Trains a classifier on pictures.

use anyhow::{Result, bail, ensure};
use smolder_datasets::{Crop, ImageStatistics, Order};
use smolder_layers::trains_batch_norm;
use smolder_training::Step;
use smolder_zoo::{Metadata, Model, Preprocessing, Sizes};

use super::preprocessing::{choose_default_shape, choose_preprocessing, describe_preprocessing};
use super::{Augment, Job, Session};
use crate::output::note;
use crate::pictures;
use crate::weights::Description;

pub(super) fn run(session: Session) -> Result<()> {
    let (flags, entry, seed) = (session.flags, session.entry(), session.flags.step.seed);
    let images = session.open_images()?;
    let start = session.open_start()?;
    let (classes, statistics) = (images.classes.len(), ImageStatistics::new(&images.train));
    let sizes = Sizes {
        classes,
        ..start.metadata.sizes
    };
    let default_shape = choose_default_shape(flags, &start, &images, &statistics);
    let setup = flags.step.resolve_with_shape(32, sizes, &default_shape)?;
    note(format_args!(
        "data: {classes} classes, {} training and {} validation images",
        images.train.len(),
        images.val.len()
    ));

    let default_preprocessing = Preprocessing {
        auto_contrast: images.auto_contrast,
        ..entry.preprocessing(setup.sizes)
    };
    let augment = flags.augment.unwrap_or(Augment::Basic);
    let crop = match (augment, default_preprocessing.crop) {
        (Augment::None, _) => Crop::Whole,
        // A model that sees whole images, such as road signs, would be misled by a small part.
        (_, None) => Crop::Jitter,
        _ => Crop::Random { flip: false },
    };
    let flip = match start.resumed.as_ref().map(|run| run.flip) {
        Some(Some(stored)) => stored,
        Some(None) => images.flippable && matches!(crop, Crop::Random { .. }),
        None => flags.flip || (images.flippable && augment == Augment::Strong),
    };
    let preprocessing = choose_preprocessing(flags, &start, default_preprocessing, &statistics)?;
    note(describe_preprocessing(&preprocessing, &setup.shape, flip));

    let model = entry.create_with_shape(setup.sizes, &setup.shape, &flags.step.seeded_cpu())?;
    let Model::Classifier(model) = model else {
        bail!("--model: {} is not a classifier", entry.name);
    };
    let target = Metadata {
        shape: setup.stored_shape(),
        classes: images.classes.clone(),
        ..Metadata::new(entry, setup.sizes)
    };
    let (model, rate_factor) = session.start_from(model, &start, &target)?;
    let has_batch_norm = trains_batch_norm(&model);
    let mut task = pictures::task(&preprocessing, &setup.shape);
    task.label_smoothing = flags.label_smoothing as f32;
    if let Some(weights) = &flags.class_weights {
        task.class_weights = weights.resolve(&images.train.class_counts(classes))?;
    }
    let shapes = task.shapes(1);
    let mut step = Step::new(model, task, session.config(&setup), &setup.selection.device)?;
    let batch_size = setup.choose_batch(&mut step, &shapes, Some(images.train.len()))?;

    let (whole, share) = session.batches(batch_size)?;
    let training = pictures::loader(
        &images.train,
        &preprocessing,
        &setup.shape,
        crop,
        whole,
        Order::Shuffled { seed },
    )
    .with_flip(flip)
    .with_share(share)
    .with_single_sample_batches(!has_batch_norm);
    ensure!(
        !step
            .ranks()
            .any(has_batch_norm && training.batch_sizes().contains(&1)),
        "a batch size of {batch_size} leaves a batch of one image, on which BatchNorm cannot learn: use another --batch-size, or a smaller --image-size if that limits it"
    );
    let job = Job {
        training: step
            .task()
            .data(training.with_strong(augment == Augment::Strong)),
        validation: step.task().data(
            pictures::for_evaluation(&images.val, &preprocessing, &setup.shape, whole)
                .with_share(share),
        ),
        description: Description {
            classes: images.classes.clone(),
            preprocessing: Some(preprocessing),
            flip: Some(flip),
            spot_checks: images.train.spot_checks(),
            ..session.describe(
                &setup,
                batch_size,
                [images.train.fingerprint(), images.val.fingerprint()],
                [images.train.len(), images.val.len()],
            )
        },
        augment,
        rate_factor,
        tokenizer: None,
        split: images.split.clone(),
        skipped: &|| {
            [
                images.skipped.clone(),
                images.train.skipped(),
                images.val.skipped(),
            ]
            .concat()
        },
    };
    session.fit(step, job)
}
