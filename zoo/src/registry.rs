//! The models by name.

use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use crate::preprocessing::{Preprocessing, Recipe};
use crate::weights::{self, Head, Metadata};
use crate::{Classifier, Error, Model, families, hub};

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// The class of a picture.
    Classification,
    /// The class of each pixel or voxel.
    Segmentation,
    /// The next token.
    Language,
}

impl std::fmt::Display for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What the data decides about a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    /// Classes, or the tokens of a language model.
    pub classes: usize,
    /// Channels of the input.
    pub channels: usize,
    /// The longest side of the input, or a language model's longest context. Only the weights of ViT,
    /// TrafficNet and GPT depend on it.
    pub size: usize,
    /// Whether the model has the dropout and stochastic depth of its paper.
    pub dropout: bool,
}

impl Sizes {
    pub(crate) fn rate(&self, of_the_paper: f64) -> f64 {
        if self.dropout { of_the_paper } else { 0.0 }
    }
}

/// A model of the zoo.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// As in timm, where that has the model.
    pub name: &'static str,
    /// What it is for.
    pub task: Task,
    /// Those of the pretrained weights, or of the paper.
    pub sizes: Sizes,
    /// The smallest [`Sizes::size`] that leaves a pixel for the last layer.
    pub least_size: usize,
    /// The repository of the pretrained weights on the Hugging Face hub.
    pub repository: Option<&'static str>,
    /// The key of the last layer.
    pub head: &'static str,
    /// The sides of a sample: one for a text, two for a picture, and three for a volume.
    pub axes: usize,
    pub(crate) recipe: Recipe,
    pub(crate) build: fn(Sizes, &Device) -> Model,
}

/// Every model.
pub fn entries() -> impl Iterator<Item = &'static Entry> {
    families::TABLES.iter().copied().flatten()
}

/// The model of this name, in any letter case.
pub fn find(name: &str) -> Result<&'static Entry, Error> {
    let found = entries().find(|entry| entry.name.eq_ignore_ascii_case(name));
    found.ok_or_else(|| Error::UnknownModel(name.to_owned()))
}

impl Entry {
    /// An ImageNet classifier, for a family's table to change further.
    pub(crate) const fn imagenet(
        repository: &'static str,
        head: &'static str,
        build: fn(Sizes, &Device) -> Model,
    ) -> Self {
        // The name is what stands between `timm/` and the weights' tag.
        let (name, mut length) = (repository.split_at(5).1, 0);
        while name.as_bytes()[length] != b'.' {
            length += 1;
        }
        Self {
            repository: Some(repository),
            head,
            ..Self::new(
                name.split_at(length).0,
                Task::Classification,
                [1000, 3, 224],
                build,
            )
        }
    }

    pub(crate) const fn new(
        name: &'static str,
        task: Task,
        [classes, channels, size]: [usize; 3],
        build: fn(Sizes, &Device) -> Model,
    ) -> Self {
        Self {
            name,
            task,
            sizes: Sizes {
                classes,
                channels,
                size,
                dropout: true,
            },
            least_size: 1,
            repository: None,
            head: "head",
            axes: if matches!(task, Task::Language) { 1 } else { 2 },
            recipe: Recipe::bicubic(0.875),
            build,
        }
    }

    pub(crate) const fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe, ..self }
    }

    pub(crate) const fn size(self, size: usize) -> Self {
        let sizes = Sizes { size, ..self.sizes };
        Self { sizes, ..self }
    }

    pub(crate) const fn least(self, least_size: usize) -> Self {
        Self { least_size, ..self }
    }

    pub(crate) const fn for_volumes(self) -> Self {
        Self { axes: 3, ..self }
    }

    /// The model, with random weights.
    pub fn create(&self, sizes: Sizes, device: &Device) -> Result<Model, Error> {
        let fits = sizes.size >= self.least_size && sizes.classes > 0 && sizes.channels > 0;
        let (model, least) = (self.name, self.least_size);
        fits.then(|| (self.build)(sizes, device))
            .ok_or(Error::TooSmall { model, least })
    }

    /// As [`create`](Self::create), for inputs with a side for each of its [`axes`](Self::axes),
    /// outermost first. A language model takes its context from `sizes`.
    pub fn create_with_shape(
        &self,
        sizes: Sizes,
        shape: &[usize],
        device: &Device,
    ) -> Result<Model, Error> {
        if !self.accepts_shape(shape) {
            return Err(Error::InputShape {
                model: self.name,
                shape: shape.to_vec(),
                axes: self.axes,
                min_side: self.least_size,
            });
        }
        Ok(match (self.create(sizes, device)?, shape) {
            (Model::Classifier(Classifier::Vit(model)), &[height, width]) => {
                model.with_input_shape([height, width], device).into()
            }
            (Model::Classifier(Classifier::TrafficNet(model)), &[height, width]) => {
                model.with_input_shape([height, width], device).into()
            }
            (model, _) => model,
        })
    }

    /// As [`create`](Self::create), with the sizes, input shape and U-Net layout of `metadata`.
    pub fn create_from_metadata(
        &self,
        metadata: &Metadata,
        device: &Device,
    ) -> Result<Model, Error> {
        let (sizes, shape) = (metadata.sizes, metadata.input_shape(self.axes));
        let config = |layout| families::unet::config(sizes).with_layout(layout);
        // Parameters are initialized lazily, so a model that is replaced has allocated none.
        Ok(
            match (
                self.create_with_shape(sizes, &shape, device)?,
                metadata.unet,
            ) {
                (Model::UNet2d(_), Some(layout)) => Model::UNet2d(config(layout).init(device)),
                (Model::UNet3d(_), Some(layout)) => Model::UNet3d(config(layout).init(device)),
                (model, _) => model,
            },
        )
    }

    pub(crate) fn accepts_shape(&self, shape: &[usize]) -> bool {
        shape.len() == self.axes && shape.iter().all(|&side| side >= self.least_size)
    }

    /// As [`create`](Self::create), for a model that must be an image classifier.
    pub fn classifier(&self, sizes: Sizes, device: &Device) -> Result<Classifier, Error> {
        match self.create(sizes, device)? {
            Model::Classifier(classifier) => Ok(classifier),
            _ => Err(Error::NoClassifier(self.name, self.task)),
        }
    }

    /// The trainable numbers at the model's own [`sizes`](Self::sizes).
    pub fn parameters(&self) -> usize {
        weights::count_parameters(&(self.build)(self.sizes, &Device::flex()))
    }

    /// How an image classifier of these sizes expects its pictures.
    pub fn preprocessing(&self, sizes: Sizes) -> Preprocessing {
        self.recipe.at(sizes.size, sizes.channels)
    }

    /// The file of the pretrained weights in the Hugging Face cache, downloaded if it is not there.
    pub fn pretrained(&self, show_progress: bool) -> Result<PathBuf, Error> {
        hub::weights(
            self.repository.ok_or(Error::NotPretrained(self.name))?,
            show_progress,
        )
    }

    /// Loads a safetensors or PyTorch file into a model made from this entry, and verifies its
    /// checksum if it has one. It has timm's keys, or for ViT and GPT-2 those of transformers.
    ///
    /// Every key must fit, except that the model keeps its own head if the file has none or one
    /// for another number of classes. A ViT's position embeddings are resampled, a GPT takes all
    /// rows of a longer position table, and the first convolution is adapted from or to one channel.
    ///
    /// The head's rows are loaded in file order. For other classes than the file's, use
    /// [`load_for`](Self::load_for).
    pub fn load<M: Module>(&self, model: M, file: &Path) -> Result<(M, Head), Error> {
        weights::load(self, model, weights::file::read_tensors(file)?, None, file)
    }

    /// As [`load`](Self::load), for the `bytes` of a safetensors file. Errors name `file`.
    pub fn load_bytes<M: Module>(
        &self,
        model: M,
        bytes: Vec<u8>,
        file: &Path,
    ) -> Result<(M, Head), Error> {
        let tensors = weights::file::parse_safetensors(bytes, file)?;
        weights::load(self, model, tensors, None, file)
    }

    /// As [`load`](Self::load), for a model with the classes of `target`. Each class gets the
    /// file's head row with the same name, or for segmentation the same label, and otherwise keeps
    /// its own. If the file does not identify its classes, the head is loaded as by `load`.
    /// A ViT's position embeddings are resampled to the [shape](Metadata::shape) of `target`.
    ///
    /// Also returns the number of classes whose row was loaded.
    pub fn load_for<M: Module>(
        &self,
        model: M,
        file: &Path,
        target: &Metadata,
    ) -> Result<(M, usize), Error> {
        let source = self.read_metadata(file)?;
        let rows = weights::head::match_rows(&source, target);
        let mut tensors = weights::file::read_tensors(file)?;
        tensors = weights::resize_vit_grid(tensors, &source, target);
        let (model, head) = weights::load(self, model, tensors, rows.as_deref(), file)?;
        let loaded_count = match (rows, head) {
            (Some(rows), _) => rows.iter().flatten().count(),
            (None, Head::Loaded) => target.sizes.classes,
            (None, Head::Replaced) => 0,
        };
        Ok((model, loaded_count))
    }

    /// As [`export_with_metadata`](Self::export_with_metadata), with only the model's name and the
    /// sizes that its tensors determine.
    pub fn export(&self, model: &impl Module, file: &Path) -> Result<(), Error> {
        weights::export(self, model, &weights::infer_metadata(self, model), file)
    }

    /// Writes a safetensors file that timm loads with `strict=True`, or for GPT-2 transformers'
    /// `GPT2LMHeadModel`. Its header holds `metadata` and a checksum.
    ///
    /// # Errors
    /// If `metadata` is [invalid](Metadata::validate), or the file cannot be written.
    pub fn export_with_metadata(
        &self,
        model: &impl Module,
        metadata: &Metadata,
        file: &Path,
    ) -> Result<(), Error> {
        (metadata.validate(self)).map_err(|cause| weights::file::unwritable(file, cause))?;
        weights::export(self, model, metadata, file)
    }

    /// Returns the metadata in the header of `file`, or else that of the timm or transformers
    /// `config.json` beside it. The numbers of classes and channels are those of the tensors.
    ///
    /// # Errors
    /// If the file cannot be read, or its metadata is invalid or names another model.
    pub fn read_metadata(&self, file: &Path) -> Result<Metadata, Error> {
        let metadata = weights::metadata::read(self, file)?;
        match metadata.model == self.name {
            true => Ok(metadata),
            false => Err(Error::WrongModel {
                file: file.to_owned(),
                expected: self.name,
                actual: metadata.model,
            }),
        }
    }

    /// The sizes in the file's [metadata](Self::read_metadata), whichever model that names.
    ///
    /// # Errors
    /// If the file cannot be read.
    pub fn sizes_in(&self, file: &Path) -> Result<Sizes, Error> {
        Ok(weights::metadata::read(self, file)?.sizes)
    }

    pub(crate) fn head_weight_key(&self) -> String {
        format!("{}.weight", self.head)
    }
}
