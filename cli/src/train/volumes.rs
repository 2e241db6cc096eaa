//! Trains a U-Net on volumes, or on 2D images with masks.

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use smolder_datasets::{Dataset, PatchAugment, PatchLoader, ScanPreprocessing, SegmentationData};
use smolder_training::{Segmentation, Step};
use smolder_zoo::{Entry, Metadata, Model, Sizes, UNet, UNetLayout};

use super::start::Start;
use super::{Augment, Job, Session};
use crate::flags::{Setup, add_remedy, format_shape};
use crate::output::note;
use crate::unet::{describe_layout, get_default_batch_size, join_axes, plan_layout};
use crate::weights::Description;

/// The smallest patch that is suggested when a run does not fit has this many voxels.
const MIN_SUGGESTED_VOXEL_COUNT: usize = 256;

/// A run's data, and what has been chosen for it.
struct Plan {
    data: SegmentationData,
    preprocessing: ScanPreprocessing,
    /// That of `preprocessing`, or else 1 for each axis.
    spacing: Vec<f32>,
    start: Start,
    /// Whether the run starts from weights, whose architecture it keeps.
    has_weights: bool,
}

pub(super) fn run(session: Session) -> Result<()> {
    let (flags, entry) = (session.flags, session.entry());
    ensure!(
        !(flags.flip && matches!(flags.augment, Some(Augment::None))),
        "--flip cannot be combined with `--augment none` for a U-Net"
    );
    let data = session.open_cases()?;
    ensure!(
        data.axes == entry.axes,
        "--model: {} takes {} axes, and {} has {}: use unet{3}d",
        entry.name,
        entry.axes,
        session.data().display(),
        data.axes
    );
    let start = session.open_start()?;
    let preprocessing = choose_preprocessing(&session, &start, &data)?;
    let plan = Plan {
        data: data.with_preprocessing(&preprocessing)?,
        spacing: match preprocessing.spacing.len() == entry.axes {
            true => preprocessing.spacing.clone(),
            false => vec![1.0; entry.axes],
        },
        preprocessing,
        start,
        has_weights: flags.start.is_given(),
    };
    let setup = plan.resolve_setup(&session)?;
    plan.print(entry, &setup);
    let get_2d = |model| match model {
        Model::UNet2d(model) => Some(model),
        _ => None,
    };
    let get_3d = |model| match model {
        Model::UNet3d(model) => Some(model),
        _ => None,
    };
    match entry.axes {
        2 => fit::<4, 3>(session, &setup, &plan, get_2d),
        _ => fit::<5, 4>(session, &setup, &plan, get_3d),
    }
}

/// Returns the preprocessing of the resumed run, or of the initial weights, or else the data's.
fn choose_preprocessing(
    session: &Session,
    start: &Start,
    data: &SegmentationData,
) -> Result<ScanPreprocessing> {
    if let Some(run) = &start.resumed {
        return run.parse_scan_preprocessing().context("--resume");
    }
    let estimated = data.estimate_preprocessing();
    if !session.flags.start.is_given() {
        return Ok(estimated);
    }
    let stored = ScanPreprocessing::from_json(start.metadata.scan_preprocessing.as_ref());
    Ok(stored.context("--weights")?.adapt_to(&estimated))
}

impl Plan {
    /// Resolves the flags, with the patch size that suits the data.
    fn resolve_setup(&self, session: &Session) -> Result<Setup> {
        let (Self { data, start, .. }, entry) = (self, session.entry());
        // Weights that store their labels also store the patch size that they were trained with.
        let default_shape = match start.metadata.labels.is_empty() {
            true => self.plan_patch(entry.sizes.size.pow(entry.axes as u32)),
            false => start.metadata.input_shape(entry.axes),
        };
        let sizes = Sizes {
            classes: data.labels.len(),
            channels: data.channels,
            ..entry.sizes
        };
        let batch_size = get_default_batch_size(entry.axes);
        (session.flags.step).resolve_with_shape(batch_size, sizes, &default_shape)
    }

    fn plan_patch(&self, max_voxel_count: usize) -> Vec<usize> {
        UNetLayout::plan_patch(&self.data.median_shape, &self.spacing, max_voxel_count)
    }

    fn choose_layout(&self, setup: &Setup, shape: &[usize]) -> Option<UNetLayout> {
        match &self.start.resumed {
            Some(run) => run.unet,
            None if self.has_weights => self.start.metadata.unet,
            None => Some(plan_layout(setup, shape, &self.spacing)),
        }
    }

    fn print(&self, entry: &Entry, setup: &Setup) {
        let Self { data, .. } = self;
        note(format_args!(
            "data: {} labels, {} training and {} validation cases, of median shape {}",
            data.labels.len(),
            data.train.len(),
            data.val.len(),
            join_axes(&data.median_shape)
        ));
        note(format_args!("preprocessing: {}", self.preprocessing));
        let (layout, patch) = (
            self.choose_layout(setup, &setup.shape),
            format_shape(&setup.shape),
        );
        let architecture = describe_layout(layout, entry.axes);
        let is_reproducible = layout == Some(plan_layout(setup, &setup.shape, &self.spacing));
        let spacing = join_axes(&self.spacing);
        note(match is_reproducible {
            true => format!("network: {architecture} (--patch-size {patch} --spacing {spacing})"),
            false => format!("network: {architecture} (--patch-size {patch})"),
        });
    }
}

fn fit<const D: usize, const L: usize>(
    session: Session,
    setup: &Setup,
    plan: &Plan,
    get_unet: fn(Model) -> Option<UNet<D>>,
) -> Result<()> {
    let (flags, entry, data) = (session.flags, session.entry(), &plan.data);
    let create_model = |metadata: &Metadata, device: &Device| {
        let model = get_unet(entry.create_from_metadata(metadata, device)?);
        model.with_context(|| format!("--model: {} is not a U-Net", entry.name))
    };
    let create_task = || Segmentation::<_, D, L> {
        forward: UNet::forward,
    };
    let target = Metadata {
        labels: data.labels.clone(),
        unet: plan.choose_layout(setup, &setup.shape),
        ..Metadata::new(entry, setup.sizes)
    };
    let model = create_model(&target, &flags.step.seeded_cpu())?;
    let (model, _) = session.start_from(model, &plan.start, &target)?;
    let augment = flags.augment.unwrap_or(Augment::Basic);
    let create_loader = |batch_size| {
        let augment = match augment {
            Augment::None => PatchAugment::None,
            Augment::Basic if !flags.flip => PatchAugment::Basic,
            Augment::Basic | Augment::Strong => PatchAugment::Mirrored,
        };
        let patch = &setup.shape[..];
        PatchLoader::new(
            data.train.clone(),
            patch,
            batch_size,
            augment,
            flags.step.seed,
        )
    };
    let shapes = create_task().shapes(1, data.channels, &setup.shape[..]);
    let sample_count = create_loader(1.try_into()?)?.batch_sizes().len();
    let (config, device) = (session.config(setup), &setup.selection.device);
    let mut step = Step::new(model, create_task(), config.clone(), device)?;
    let batch_size = setup.choose_batch(&mut step, &shapes, Some(sample_count))?;
    let description = Description {
        classes: data.names.clone(),
        labels: data.labels.clone(),
        case_format: data.format.clone(),
        unet: target.unet,
        scan_preprocessing: plan.preprocessing.to_json(),
        ..session.describe(
            setup,
            batch_size,
            [data.train.fingerprint(), data.val.fingerprint()],
            [data.train.len(), data.val.len()],
        )
    };
    let (whole, share) = session.batches(batch_size)?;
    let job = Job {
        training: step.task().data(create_loader(whole)?.with_share(share)),
        validation: description
            .sliding_window(batch_size)
            .over(data.val.clone()),
        description,
        augment,
        // Instance norm, like BatchNorm, makes the usual learning rate safe for loaded weights.
        rate_factor: 1.0,
        tokenizer: None,
        split: data.split.clone(),
        skipped: &|| data.skipped.clone(),
    };
    // A resumed run keeps its patch size, and one rank cannot plan for all.
    let can_shrink = flags.resume.is_none() && step.ranks().count() == 1;
    let budget = step.budget().filter(|_| can_shrink);
    let check_fit = |shape: &[usize]| -> Option<bool> {
        let metadata = Metadata {
            unet: plan.choose_layout(setup, shape),
            ..target.clone()
        };
        let model = create_model(&metadata, &Device::flex()).ok()?;
        let mut step = Step::for_planning(model, create_task(), config.clone(), device).ok()?;
        let batch = create_task().shapes(batch_size.get(), data.channels, shape);
        let windows = batch[..1].to_vec();
        Some(step.forecast(budget?, &[batch], &[windows]).ok()?.0.fits)
    };
    let find_smaller_patch = || {
        let mut voxel_count: usize = budget.map(|_| setup.shape.iter().product())?;
        while voxel_count / 2 >= MIN_SUGGESTED_VOXEL_COUNT {
            let shape = plan.plan_patch(voxel_count / 2);
            if check_fit(&shape)? {
                return Some(format!("--patch-size {}", format_shape(&shape)));
            }
            voxel_count = shape.iter().product();
        }
        None
    };
    session.fit(step, job).map_err(|mut error| {
        add_remedy(&mut error, find_smaller_patch);
        error
    })
}
