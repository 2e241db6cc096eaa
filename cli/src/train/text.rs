//! Trains a GPT on text.

use anyhow::{Context, Result, bail};
use smolder_datasets::{Dataset, Order, TokenLoader, Tokenizer};
use smolder_training::{LanguageModelling, Step};
use smolder_zoo::{Gpt, Metadata, Model, Sizes};

use super::{Augment, Job, Session};
use crate::output::note;
use crate::ranks;
use crate::weights::{Description, TOKENIZER, open_tokenizer};

/// By default.
const BATCH_TOKENS: usize = 8192;

pub(super) fn run(session: Session) -> Result<()> {
    let (flags, entry) = (session.flags, session.entry());
    let start = session.open_start()?;
    let own = (flags.resume.as_ref())
        .map(|run| run.join(TOKENIZER))
        .filter(|file| file.exists() || (session.has_state && flags.start.is_given()));
    let tokenizer = ranks::in_turns(|| match own.as_ref().or(flags.tokenizer.as_ref()) {
        Some(path) => open_tokenizer(path).map(Some),
        None => start
            .weights
            .as_ref()
            .map(|it| it.load_tokenizer())
            .transpose(),
    })?;
    if let (Some(weights), Some(tokenizer), Some(_)) =
        (&start.weights, &tokenizer, &flags.tokenizer)
        && let Some(own) = weights.find_own_tokenizer()?
    {
        check_same_vocabulary(tokenizer, &own)?;
    }
    let text = session.open_text(tokenizer)?;
    let sizes = Sizes {
        classes: text.tokenizer.len(),
        ..start.metadata.sizes
    };
    let setup = flags.step.resolve(
        (BATCH_TOKENS / flags.step.context(sizes.size)).max(1),
        sizes,
    )?;
    note(format_args!(
        "data: a vocabulary of {}, {} training and {} validation tokens",
        sizes.classes,
        text.train.len(),
        text.val.len()
    ));
    let model_sizes = Sizes {
        size: start.position_count.unwrap_or(setup.sizes.size),
        ..setup.sizes
    };
    let Model::Gpt(model) = entry.create(model_sizes, &flags.step.seeded_cpu())? else {
        bail!("--model: {} is no GPT", entry.name);
    };
    let (model, rate_factor) =
        session.start_from(model, &start, &Metadata::new(entry, setup.sizes))?;
    let position_count = Some(model.context_length());
    let (task, context) = (LanguageModelling { loss: Gpt::loss }, setup.sizes.size);
    let shapes = task.shapes(1, context);
    let mut step = Step::new(model, task, session.config(&setup), &setup.selection.device)?;
    let batch_size = setup.choose_batch(&mut step, &shapes, Some(text.train.len() / context))?;
    let (whole, share) = session.batches(batch_size)?;
    let data = |tokens, order| {
        let loader = TokenLoader::new(tokens, context.try_into()?, whole, order);
        anyhow::Ok(
            step.task()
                .data(loader.context("--context")?.with_share(share)),
        )
    };
    let job = Job {
        training: data(
            text.train.clone(),
            Order::Shuffled {
                seed: flags.step.seed,
            },
        )?,
        validation: data(text.val.clone(), Order::Sequential)?,
        description: Description {
            position_count,
            ..session.describe(
                &setup,
                batch_size,
                [text.train.fingerprint(), text.val.fingerprint()],
                [text.train.len(), text.val.len()],
            )
        },
        augment: Augment::None,
        rate_factor,
        tokenizer: Some(text.tokenizer.clone()),
        split: text.split.clone(),
        skipped: &|| text.skipped.clone(),
    };
    session.fit(step, job)
}

/// Refuses a tokenizer that would give the rows of the loaded embedding to other tokens.
fn check_same_vocabulary(given: &Tokenizer, own: &Tokenizer) -> Result<()> {
    for id in 0..given.len().min(own.len()) as u32 {
        let [actual, expected] = [given, own].map(|tokenizer| tokenizer.decode(&[id]).ok());
        if let Some((actual, expected)) = actual.zip(expected).filter(|(a, b)| a != b) {
            bail!(
                "--tokenizer: its token {id} is {actual:?}, but the weights were trained with \
                 {expected:?}. Omit --tokenizer to use their own"
            );
        }
    }
    Ok(())
}
