//! A model and its task with no data set, for the commands that only measure.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use burn::module::Module;
use smolder_training::{Batch, LanguageModelling, Segmentation, Shapes, Step, Task, random_batch};
use smolder_zoo::{Entry, Gpt, Metadata, Model, Sizes, UNet};

use crate::flags::{Setup, StepFlags, format_shape, is_isotropic, within};
use crate::pictures;
use crate::unet::SpacingFlag;

const PICTURES: Segmentation<UNet<4>, 4, 3> = Segmentation {
    forward: UNet::forward,
};
const VOLUMES: Segmentation<UNet<5>, 5, 4> = Segmentation {
    forward: UNet::forward,
};
const TEXT: LanguageModelling<Gpt> = LanguageModelling { loss: Gpt::loss };

#[derive(clap::Args)]
pub struct WorkloadFlags {
    #[command(flatten)]
    step: StepFlags,
    /// The size of the head, or of a language model's vocabulary [default: the model's]
    #[arg(long, value_name = "N", value_parser = within(2, 1_000_000))]
    classes: Option<usize>,
    /// The channels of an image or a volume [default: the model's]
    #[arg(long, value_name = "N", value_parser = within(1, 64))]
    channels: Option<usize>,
    /// As in train, where strong gives a classifier mixed batches
    #[arg(long, value_parser = ["none", "basic", "strong"], ignore_case = true)]
    augment: Option<String>,
    #[command(flatten)]
    spacing: SpacingFlag,
}

pub struct Workload {
    pub entry: &'static Entry,
    pub setup: Setup,
    pub batch_size: usize,
    /// Whether training batches have the second labels of mixup or cutmix.
    is_mixed: bool,
}

/// What a command does with a step, whatever its model.
pub trait Job {
    /// Whether it runs the model. If not, no weight is allocated.
    const NEEDS_WEIGHTS: bool;

    fn run<M: Module, T: Task<M>>(self, step: Step<M, T>, workload: &Workload) -> Result<()>;
}

impl WorkloadFlags {
    pub fn run(&self, job: impl Job) -> Result<()> {
        let entry = self.step.model;
        ensure!(
            entry.axes > 1 || self.channels.is_none(),
            "--channels: {} reads tokens",
            entry.name
        );
        let sizes = Sizes {
            classes: self.classes.unwrap_or(entry.sizes.classes),
            channels: self.channels.unwrap_or(entry.sizes.channels),
            ..entry.sizes
        };
        let setup = self.step.resolve([8, 64, 2][entry.axes - 1], sizes)?;
        let unet = self.spacing.plan_layout(entry, &setup)?;
        let (sizes, batch_size) = (setup.sizes, setup.batch_size.map_or(1, NonZeroUsize::get));
        let mut workload = Workload {
            entry,
            setup,
            batch_size,
            is_mixed: (self.augment.as_ref())
                .is_some_and(|name| name.eq_ignore_ascii_case("strong")),
        };
        workload.setup.most_samples = workload.most_samples();
        ensure!(
            batch_size <= workload.setup.most_samples,
            "--classes {}: a batch must have fewer than 2³² logits",
            sizes.classes
        );
        // Pretrained weights keep their whole position table at a shorter context.
        let size = match (entry.task, entry.repository) {
            (smolder_zoo::Task::Language, Some(_)) => sizes.size.max(entry.sizes.size),
            _ => sizes.size,
        };
        let (shape, cpu) = (&workload.setup.shape, self.step.seeded_cpu());
        let metadata = Metadata {
            shape: Some(shape.clone()),
            unet,
            ..Metadata::new(entry, Sizes { size, ..sizes })
        };
        match entry.create_from_metadata(&metadata, &cpu)? {
            Model::Classifier(model) => {
                let task = pictures::task(&entry.preprocessing(sizes), shape);
                workload.run(job, model, task)
            }
            Model::UNet2d(model) => workload.run(job, model, PICTURES),
            Model::UNet3d(model) => workload.run(job, model, VOLUMES),
            Model::Gpt(model) => workload.run(job, model, TEXT),
        }
    }
}

impl Workload {
    fn run<M: Module, J: Job>(mut self, job: J, model: M, task: impl Task<M>) -> Result<()> {
        let Setup {
            config, selection, ..
        } = &self.setup;
        let create = if J::NEEDS_WEIGHTS {
            Step::new
        } else {
            Step::for_planning
        };
        let mut step = create(model, task, config.clone(), &selection.device)?;
        self.batch_size = self
            .setup
            .choose_batch(&mut step, &self.shapes(1), None)?
            .get();
        job.run(step, &self)
    }

    /// The largest batch that kernels can index.
    fn most_samples(&self) -> usize {
        let classes = self.setup.sizes.classes;
        // A language model's logits exist only in chunks.
        let rows = match self.entry.task {
            smolder_zoo::Task::Segmentation => self.setup.shape.iter().product(),
            _ => 1,
        };
        self.setup
            .most_samples
            .min(u32::MAX as usize / (rows * classes))
    }

    /// Returns the shapes of a training batch.
    pub fn shapes(&self, samples: usize) -> Shapes {
        self.build_shapes(samples, self.is_mixed)
    }

    /// Returns the shapes that are evaluated. Without their classes, patches get their logits back,
    /// as a sliding window's do.
    pub fn evaluation_shapes(&self) -> Vec<Shapes> {
        let shapes = self.build_shapes(self.batch_size, false);
        let windows =
            (self.entry.task == smolder_zoo::Task::Segmentation).then(|| shapes[..1].to_vec());
        [shapes].into_iter().chain(windows).collect()
    }

    fn build_shapes(&self, samples: usize, is_mixed: bool) -> Shapes {
        let sizes = self.setup.sizes;
        match (self.entry.task, self.entry.axes) {
            (smolder_zoo::Task::Classification, _) => {
                pictures::task(&self.entry.preprocessing(sizes), &self.setup.shape)
                    .mixed_shapes(samples, is_mixed)
            }
            (smolder_zoo::Task::Segmentation, 2) => {
                PICTURES.shapes(samples, sizes.channels, &self.setup.shape[..])
            }
            (smolder_zoo::Task::Segmentation, _) => {
                VOLUMES.shapes(samples, sizes.channels, &self.setup.shape[..])
            }
            (smolder_zoo::Task::Language, _) => TEXT.shapes(samples, sizes.size),
        }
    }

    pub fn random_batch(&self, shapes: &Shapes) -> Batch {
        let Setup { sizes, config, .. } = &self.setup;
        let mut batch = random_batch(shapes, sizes.classes, config.seed);
        // A mixed batch's weight lies between 0 and 1.
        if let [_, weight, _, _] = &mut batch[..] {
            *weight = [0.5f32].into();
        }
        batch
    }
}

impl std::fmt::Display for Workload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Setup { shape, config, .. }, batch_size) = (&self.setup, self.batch_size);
        let power = match is_isotropic(shape) {
            true => ["", "²", "³"][self.entry.axes - 1],
            false => "",
        };
        write!(
            f,
            "{}, {batch_size} × {}{power}, {}",
            self.entry.name,
            format_shape(shape),
            config.precision
        )
    }
}
