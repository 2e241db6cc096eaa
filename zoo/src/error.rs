//! Why a model or its weights could not be had.

use std::path::PathBuf;

/// Problems that a message lists before it only counts the rest.
const LISTED: usize = 20;

/// A failure of the zoo. Each message is complete, so none has a source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An input shape has the wrong number of axes, or a side that is too short.
    #[error("the input shape is {shape:?}, but {model} needs {axes} sides of at least {min_side}")]
    InputShape {
        /// The model's name.
        model: &'static str,
        /// The requested shape.
        shape: Vec<usize>,
        /// The model's number of axes.
        axes: usize,
        /// The model's minimum side.
        min_side: usize,
    },
    /// No model has this name.
    #[error("there is no model `{0}`; the zoo has {names}", names = names())]
    UnknownModel(String),
    /// The model is for another task.
    #[error("{0} is a {1} model, not an image classifier")]
    NoClassifier(&'static str, crate::Task),
    /// The sizes leave the model nothing to work on.
    #[error("{model} needs a class, a channel, and an input of size {least} or more")]
    TooSmall {
        /// The model's name.
        model: &'static str,
        /// Its smallest input.
        least: usize,
    },
    /// Nobody has published weights for the model.
    #[error("{0} has no pretrained weights")]
    NotPretrained(&'static str),
    /// A file of weights could not be written.
    #[error("cannot write {}: {cause}", file.display())]
    Unwritable {
        /// The file.
        file: PathBuf,
        /// The reason.
        cause: String,
    },
    /// The hub did not give the file.
    #[error("cannot download {repository} from the Hugging Face hub: {cause}")]
    Download {
        /// The repository.
        repository: String,
        /// The client's reason.
        cause: String,
    },
    /// A file of weights is absent or damaged.
    #[error("cannot read {}: {cause}", file.display())]
    Unreadable {
        /// The file.
        file: PathBuf,
        /// The reason.
        cause: String,
    },
    /// Neither a weights file nor a `config.json` beside it names the model.
    #[error("{} does not name its model, and no config.json beside it does", .0.display())]
    UnnamedModel(PathBuf),
    /// The metadata of a weights file names another model.
    #[error("{} holds weights of {actual}, not of {expected}", file.display())]
    WrongModel {
        /// The file.
        file: PathBuf,
        /// The model that was to load it.
        expected: &'static str,
        /// The model that the file, or the `config.json` beside it, names.
        actual: String,
    },
    /// A file of weights is for another model.
    #[error("{} does not fit the model: {}", file.display(), list(problems))]
    Mismatch {
        /// The file.
        file: PathBuf,
        /// Each key that is missing, extra or misshapen.
        problems: Vec<String>,
    },
}

fn names() -> String {
    let names: Vec<_> = crate::entries().map(|entry| entry.name).collect();
    names.join(", ")
}

fn list(problems: &[String]) -> String {
    let rest = (problems.len() > LISTED).then(|| format!("and {} more", problems.len() - LISTED));
    let lines = problems.iter().take(LISTED).chain(&rest);
    lines.map(String::as_str).collect::<Vec<_>>().join("; ")
}
