//! `smolder eval`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use serde_json::{Value, json};
use smolder_datasets::{Order, Problem, TokenLoader};
use smolder_layers::memory::mib;
use smolder_training::{LanguageModelling, Score, Segmentation, Step, Task, Validation};
use smolder_zoo::{Classifier, Gpt, Model, UNet};

use crate::flags::{DataFlags, InferenceFlags, naming_the_flag};
use crate::output::{Output, Skipped, note};
use crate::pictures;
use crate::validation::Source;
use crate::weights::Trained;

/// Score a run's model on a data set, without the samples that it trained on
#[derive(clap::Args)]
#[command(after_help = "Example:\n  smolder eval runs/photos --data photos")]
pub struct Flags {
    /// The folder of a run
    run: PathBuf,
    /// Data of the run's kind. Its validation split is scored, or all of it if it has none
    #[arg(long)]
    data: PathBuf,
    #[command(flatten)]
    layout: DataFlags,
    /// Take the run's best weights, and not its latest
    #[arg(long)]
    best: bool,
    /// Pass over files that cannot be read, and list them
    #[arg(long)]
    skip_bad: bool,
    #[command(flatten)]
    inference: InferenceFlags,
    #[command(flatten)]
    output: Output,
}

struct Evaluation<'a> {
    flags: &'a Flags,
    trained: &'a Trained,
    source: Source<'a>,
    batch_size: NonZeroUsize,
}

struct Outcome {
    score: Score,
    peak: u64,
    skipped: Vec<Problem>,
}

pub fn run(flags: &Flags) -> Result<()> {
    flags.inference.limit_loaders();
    let trained = Trained::of_run(&flags.run, flags.best)?;
    flags.layout.check_model(trained.entry, &flags.data)?;
    let batch_size = flags.inference.batch_size(trained.description.batch_size)?;
    let model = trained.load(&burn::tensor::Device::flex())?;
    let evaluation = Evaluation {
        flags,
        trained: &trained,
        source: Source::new(
            &flags.run,
            &trained,
            &flags.data,
            &flags.layout,
            flags.skip_bad,
        )
        .context("--data")?,
        batch_size,
    };
    let outcome = match model {
        Model::Classifier(model) => evaluation.images(model),
        Model::UNet2d(model) => evaluation.cases::<4, 3>(model),
        Model::UNet3d(model) => evaluation.cases::<5, 4>(model),
        Model::Gpt(model) => evaluation.text(model),
    };
    evaluation.print(outcome?)
}

impl Evaluation<'_> {
    fn score<M: Module, T: Task<M>>(
        &self,
        model: M,
        task: T,
        validation: impl Validation<M, T>,
        skipped: impl Fn() -> Vec<Problem>,
    ) -> Result<Outcome> {
        let mut step: Step<M, T> = self.flags.inference.step(model, task)?;
        step.plan(&[], &validation.shapes())
            .map_err(naming_the_flag)?;
        let score = validation.score(&mut step).map_err(naming_the_flag)?;
        ensure!(
            score.loss_sum.is_finite(),
            smolder_training::Error::NotANumber
        );
        ensure!(
            score.samples > 0,
            "--data: {} has no sample that can be read",
            self.flags.data.display()
        );
        Ok(Outcome {
            score,
            peak: step.peak_bytes(),
            skipped: skipped(),
        })
    }

    fn images(&self, model: Classifier) -> Result<Outcome> {
        let images = self.source.open_images()?;
        let preprocessing = self.trained.preprocessing();
        let shape = self.trained.input_shape();
        let task = pictures::task(&preprocessing, &shape);
        let batches = task.data(
            pictures::for_evaluation(&images.val, &preprocessing, &shape, self.batch_size)
                .with_cache(0),
        );
        self.score(model, task, batches, || {
            [images.skipped.clone(), images.val.skipped()].concat()
        })
    }

    fn cases<const D: usize, const L: usize>(&self, model: UNet<D>) -> Result<Outcome> {
        let (cases, run) = (self.source.open_cases()?, &self.trained.description);
        let task = Segmentation::<_, D, L> {
            forward: UNet::forward,
        };
        self.score(
            model,
            task,
            run.sliding_window(self.batch_size).over(cases.val),
            || cases.skipped.clone(),
        )
    }

    fn text(&self, model: Gpt) -> Result<Outcome> {
        let text = self.source.open_text()?;
        let context = self.trained.description.sizes.size.try_into()?;
        let task = LanguageModelling { loss: Gpt::loss };
        let batches = task.data(TokenLoader::new(
            text.val,
            context,
            self.batch_size,
            Order::Sequential,
        )?);
        self.score(model, task, batches, || text.skipped.clone())
    }

    fn print(
        &self,
        Outcome {
            score,
            peak,
            skipped: problems,
        }: Outcome,
    ) -> Result<()> {
        let (run, mut skipped) = (&self.trained.description, Skipped::default());
        skipped.list(problems);
        note(format_args!("data: {}", self.source.describe_counts()));
        let share = |part: usize, whole: usize| (whole > 0).then(|| part as f64 / whole as f64);
        let accuracies = score.classes.iter().zip(&run.classes).map(|(hits, name)| {
            json!({ "class": name, "samples": hits.samples, "accuracy": share(hits.top1, hits.samples) })
        });
        let dices = score
            .dice
            .iter()
            .flat_map(|dice| dice.per_class())
            .zip(run.classes.iter().zip(&run.labels));
        let dices = dices
            .map(|(dice, (name, label))| json!({ "class": name, "label": label, "dice": dice }));
        let per_class: Vec<Value> = accuracies.chain(dices).collect();

        let top5 = score
            .top5()
            .map(|share| format!(", top-5 {:.1}%", 100.0 * share));
        let mut lines = vec![format!(
            "{} samples: {score}{}",
            score.samples,
            top5.unwrap_or_default()
        )];
        lines.extend(per_class.iter().zip(&run.classes).map(|(row, name)| {
            let figure = match (row["accuracy"].as_f64(), row["dice"].as_f64()) {
                (Some(share), _) => format!("{:.1}%", 100.0 * share),
                (_, Some(dice)) => format!("{dice:.3}"),
                _ => "-".to_owned(),
            };
            format!("{figure:>8}  {name}")
        }));
        let mut result = json!({
            "samples": score.samples,
            "loss": score.loss(),
            "per_class": per_class,
            "split": self.source.serialize_counts(),
            "peak_mib": mib(peak),
            "skipped": skipped.files(),
        });
        for (key, figure) in [
            ("accuracy", score.accuracy()),
            ("top5", score.top5()),
            ("dice", score.mean_dice()),
        ] {
            if let Some(figure) = figure {
                result[key] = figure.into();
            }
        }
        self.flags.output.print_lines(&result, lines)
    }
}
