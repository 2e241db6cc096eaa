//! A run's flags as a table, from three layers: a resumed run, a configuration file, and the command
//! line. Each later one wins.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use serde::Deserialize;
use serde_json::Value;
use smolder_datasets::read_bounded;
use smolder_training::RunFolder;

use super::stored_path::{parse_stored_path, store_path};
use super::{Flags, batch};
use crate::escape::Lines;
use crate::ranks;

const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// These say how the command is to behave, and are no part of a run.
const PASSING: &[&str] = &["config", "resume", "out", "json", "tui", "help"];
/// These depend on the machine, so a resumed run does not take them from the first.
const LOCAL: &[&str] = &["device", "no-cudnn", "no-tf32", "recompute"];
/// What else a resumed run may change.
const CHANGEABLE: &[&str] = &[
    "memory",
    "host-memory",
    "precision",
    "epochs",
    "steps",
    "patience",
    "lr",
    "clip-norm",
    "save-every",
    "data",
    "val-data",
    "masks",
    "skip-bad",
    "shard-optimizer",
    // Only together, and with the number of ranks.
    "batch-size",
    "accumulate",
];
/// These may differ between ranks. What the files hold is compared apart.
const OWN: &[&str] = &[
    "memory",
    "host-memory",
    "data",
    "val-data",
    "masks",
    "weights",
    "tokenizer",
];
/// Flags that take each other's place.
const RIVALS: [[&str; 2]; 2] = [["epochs", "steps"], ["pretrained", "weights"]];

/// From a flag's long name to its value. A switch has none.
#[derive(Clone, Default)]
pub struct Settings(BTreeMap<String, Option<OsString>>);

fn strict() -> Command {
    Flags::augment_args(Command::new("smolder train"))
}

/// `command` without the flags that another layer may give.
pub fn lenient(command: Command) -> Command {
    command.mut_args(|flag| flag.required(false).requires(Resettable::<clap::Id>::Reset))
}

impl Settings {
    fn of(matches: &ArgMatches, wanted: impl Fn(ValueSource) -> bool) -> Self {
        let command = strict();
        let flags = command.get_arguments().filter_map(|flag| {
            let id = flag.get_id().as_str();
            let source = matches.value_source(id).filter(|&source| wanted(source))?;
            let value = matches
                .get_raw(id)?
                .next()
                .filter(|_| flag.get_action().takes_values());
            (value.is_some() || source == ValueSource::CommandLine)
                .then_some((flag.get_long()?.to_owned(), value.map(Into::into)))
        });
        Self(flags.collect())
    }

    /// From TOML's or JSON's values.
    fn from_table(table: BTreeMap<String, Value>) -> Result<Self> {
        let (command, mut settings) = (strict(), Self::default());
        let names = command.get_arguments().filter_map(clap::Arg::get_long);
        let names: Vec<_> = names
            .filter(|name| !["config", "resume"].contains(name))
            .collect();
        for (key, value) in table {
            let name = key.to_ascii_lowercase().replace('_', "-");
            if !names.contains(&name.as_str()) {
                let likeness = |other: &&&str| strsim::jaro_winkler(&name, other);
                let nearest = names
                    .iter()
                    .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
                bail!(
                    "there is no key `{key}`: did you mean `{}`?",
                    nearest.unwrap_or(&"")
                );
            }
            let text = |value: &Value| {
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned)
            };
            let value = match value {
                Value::Bool(false) => continue,
                Value::Bool(true) => None,
                Value::Array(items) => {
                    Some(items.iter().map(text).collect::<Vec<_>>().join(",").into())
                }
                Value::Object(_) | Value::Null => match parse_stored_path(&value) {
                    Some(path) => Some(path.into_os_string()),
                    None => bail!("`{key}` needs a number, a text, true or false"),
                },
                other => Some(text(&other).into()),
            };
            ensure!(
                settings.0.insert(name, value).is_none(),
                "`{key}` is given twice"
            );
        }
        Ok(settings)
    }

    fn of_file(file: &Path) -> Result<Self> {
        let text = String::from_utf8(read_bounded(file, MAX_CONFIG_BYTES)?)
            .context("the file is not UTF-8, as TOML requires")?;
        Self::from_table(toml::from_str(&text).map_err(|error| Lines::split(&error.to_string()))?)
    }

    /// With the samples of a step.
    fn of_run(run: &Path) -> Result<(Self, usize)> {
        #[derive(Deserialize)]
        struct Stored {
            flags: BTreeMap<String, Value>,
            samples_per_step: usize,
        }
        let stored: Stored = RunFolder::settings(run)?;
        let mut settings = Self::from_table(stored.flags)?;
        settings.0.retain(|name, _| !LOCAL.contains(&name.as_str()));
        Ok((settings, stored.samples_per_step))
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(self.0.get(name)?.as_ref()?.to_string_lossy().into_owned())
    }

    /// What `run.json` holds.
    pub fn stored(&self) -> Value {
        let kept = self
            .0
            .iter()
            .filter(|(name, _)| !PASSING.contains(&name.as_str()));
        let value = |value: &Option<OsString>| value.as_deref().map_or(true.into(), store_path);
        kept.map(|(name, text)| (name.clone(), value(text)))
            .collect()
    }

    /// The flags on which all ranks must agree, each as `--name value`.
    pub fn common(&self) -> Vec<String> {
        let apart = [PASSING, LOCAL, OWN].concat();
        let names = self.0.keys().filter(|name| !apart.contains(&name.as_str()));
        let flag = |name: &String| match self.text(name) {
            Some(value) => format!("--{name} {}", value.to_lowercase()),
            None => format!("--{name}"),
        };
        names.map(flag).collect()
    }

    /// Writes down what a default came to, so that the run resumes alike if the default changes.
    pub fn settle(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.to_owned(), Some(value.into()));
    }

    fn under(mut self, upper: Self) -> Self {
        for rivals in RIVALS
            .iter()
            .filter(|rivals| rivals.iter().any(|name| upper.0.contains_key(*name)))
        {
            self.0.retain(|name, _| !rivals.contains(&name.as_str()));
        }
        self.0.extend(upper.0);
        self
    }

    /// Drops the flags that a resumed run cannot change, and refuses them if they would.
    fn keep_to(&mut self, stored: &Self) -> Result<()> {
        let text = |value: &Option<OsString>| {
            value
                .as_ref()
                .map_or("on".into(), |text| text.to_string_lossy().to_lowercase())
        };
        let is_fixed = |name: &String| {
            ![PASSING, LOCAL, CHANGEABLE]
                .concat()
                .contains(&name.as_str())
        };
        ensure!(
            !self.0.contains_key("val-data") || stored.0.contains_key("val-data"),
            "--val-data cannot be added when a run resumes, since its split is fixed: pass it to \
             `smolder eval`, or start a new run with --weights"
        );
        for (name, given) in self.0.extract_if(.., |name, _| is_fixed(name)) {
            let is_same_file = given
                .as_ref()
                .and_then(|path| std::path::absolute(path).ok())
                .is_some_and(|path| stored.0.get(&name) == Some(&Some(path.into())));
            let (given, was) = (
                text(&given),
                stored.0.get(&name).map_or("not given".into(), text),
            );
            let is_equal = given == was
                || given
                    .parse::<f64>()
                    .is_ok_and(|number| was.parse() == Ok(number));
            ensure!(
                is_equal || is_same_file,
                "--{name} cannot change when a run resumes: it was {was}, and is {given}"
            );
        }
        Ok(())
    }
}

/// The flags that the layers add up to, and their table with the defaults.
pub fn resolve(matches: &ArgMatches) -> Result<(Flags, Settings)> {
    let mut settings = Settings::of(matches, |source| source == ValueSource::CommandLine);
    let config = matches.get_one::<PathBuf>("config");
    if let Some(file) = config {
        settings = Settings::of_file(file)
            .with_context(|| format!("--config {}", file.display()))?
            .under(settings);
    }
    let mut whole_batch = None;
    if let Some(run) = matches.get_one::<PathBuf>("resume") {
        let out = matches.get_one::<PathBuf>("out");
        ensure!(
            out.is_none_or(|out| out == run),
            "--out: a run resumes in its own folder"
        );
        let (stored, samples) = Settings::of_run(run).context("--resume")?;
        settings.keep_to(&stored)?;
        let (given, ranks) = (settings.text("batch-size"), ranks::current().count());
        settings = stored.under(settings);
        let parts = settings
            .text("accumulate")
            .and_then(|text| text.parse().ok());
        let parts = parts.map_or(1, NonZeroUsize::get);
        let whole = batch::resumed(samples, ranks, parts, given.as_deref())?;
        settings.settle("batch-size", whole.get().div_ceil(ranks).to_string());
        whole_batch = Some(whole);
        settings.settle("out", run);
    }
    if !settings.0.contains_key("model")
        && let Some(Some(weights)) = settings.0.get("weights")
    {
        let entry = ranks::in_turns(|| crate::weights::identify_model(weights.as_ref()))?;
        settings.settle("model", entry.name);
    }
    let arguments = settings.0.iter().map(|(name, value)| {
        let mut argument = OsString::from(format!("--{name}"));
        argument.extend(
            value
                .iter()
                .flat_map(|value| ["=".as_ref(), value.as_os_str()]),
        );
        argument
    });
    let matches = strict()
        .no_binary_name(true)
        .try_get_matches_from(arguments)
        .inspect_err(|_| {
            config.inspect(|file| {
                crate::output::note(format_args!(
                    "with the keys of {} as flags:",
                    file.display()
                ))
            });
        })?;
    Ok((
        Flags {
            whole_batch,
            ..Flags::from_arg_matches(&matches)?
        },
        Settings::of(&matches, |_| true),
    ))
}
