//! Selects the characters of a text that are for training and for validation.

use std::collections::HashSet;
use std::path::Path;

use super::blocks::BlockIndex;
use super::document::{Document, Span};
use super::overlap::find_overlaps;
use crate::split::{Assignment, Inventory, LayoutRules, Role, SampleNamer, SampleRecord};
use crate::{Error, Split, SplitMode, SplitSummary};

/// Without validation files, validation takes one in this many characters.
const VALIDATION_DIVISOR: usize = 10;

/// The readable files of a text.
pub(super) struct Documents<'a> {
    pub data_path: &'a Path,
    pub val_data: Option<&'a Path>,
    pub rules: LayoutRules,
    /// The training files, followed by the validation files.
    pub files: Vec<Document>,
    pub training_count: usize,
}

/// The result of [`Documents::select`].
pub(super) struct Selection<'a> {
    pub training: Vec<Span<'a>>,
    pub validation: Vec<Span<'a>>,
    /// Its split may lack the block index.
    pub assignment: Assignment,
    /// Replaces the boundary between the spans: they are tokenized as one text, and split after
    /// this many tokens.
    pub token_boundary: Option<usize>,
}

pub(super) fn count_characters(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.characters.len()).sum()
}

impl Documents<'_> {
    pub(super) fn has_validation(&self) -> bool {
        self.training_count < self.files.len()
    }

    fn create_namer(&self) -> SampleNamer<'_> {
        SampleNamer::new(self.data_path).with_validation(self.val_data)
    }

    /// Describes the source of each split, as a phrase for the user.
    pub(super) fn describe_split(&self) -> String {
        let describe = |files: &[Document]| match files {
            [] => "the last tenth of the characters".to_owned(),
            [only] => only.path.display().to_string(),
            [first, rest @ ..] => format!("{} and {} more", first.path.display(), rest.len()),
        };
        let (training, validation) = self.files.split_at(self.training_count);
        let (training, validation) = (describe(training), describe(validation));
        format!("training on {training}, validation on {validation}")
    }

    pub(super) fn select(&self, mode: SplitMode) -> Result<Selection<'_>, Error> {
        let mut selection = match mode {
            SplitMode::New => self.select_new(None)?,
            SplitMode::Inherit(parent) => self.select_new(Some(parent))?,
            SplitMode::Resume(stored) => {
                self.select_spans(self.create_inventory().resume_split(stored)?)?
            }
            SplitMode::Evaluate(stored) => self.select_untrained(stored)?,
        };
        selection.assignment.split.rules = self.rules;
        let summary = &mut selection.assignment.summary;
        summary.own_count = count_characters(&selection.validation) - summary.new_count;
        Ok(selection)
    }

    /// Makes a new split, without the validation files that are excerpts of the training text.
    fn select_new(&self, parent: Option<&Split>) -> Result<Selection<'_>, Error> {
        let mut selection = self.select_spans(self.create_inventory().into_assignment(parent))?;
        if !self.has_validation() {
            return Ok(selection);
        }
        selection.index_training_text()?;
        let split = &mut selection.assignment.split;
        let matcher = split.text_blocks.as_ref().map(BlockIndex::create_matcher);
        let files = split.samples.iter_mut().zip(&self.files);
        for (record, file) in files.skip(self.training_count) {
            if let Some(matcher) = &matcher
                && matcher.is_excerpt(&file.slice(0..file.character_count))?
            {
                let trained = file.to_record(self.create_namer(), file.character_count);
                (record.role, record.text) = (Role::Duplicate, trained.text);
            }
        }
        self.select_spans(selection.assignment)
    }

    /// Lists the files with the roles of a new split: by their names, or else with the last tenth
    /// of the distinct text for validation. A copy of a file is split as that file is.
    fn create_inventory(&self) -> Inventory<'_> {
        let mut seen = HashSet::new();
        let distinct = self.files.iter().filter(|file| seen.insert(file.content));
        let total: usize = distinct.map(|file| file.character_count).sum();
        match self.has_validation() {
            true => self.split_at(usize::MAX, false),
            false => self.split_at(total - total.div_ceil(VALIDATION_DIVISOR), true),
        }
    }

    /// Lists the files with the first `boundary` characters of the training files for training.
    pub(super) fn split_at(&self, mut boundary: usize, merges_copies: bool) -> Inventory<'_> {
        let namer = self.create_namer();
        let mut inventory = Inventory {
            data_path: self.data_path,
            samples: self.files.iter().map(|f| f.to_record(namer, 0)).collect(),
            skipped: Vec::new(),
            has_validation: self.has_validation(),
            is_decoded_lazily: false,
        };
        let first_copies = inventory.find_first_copies();
        for (index, file) in self.files[..self.training_count].iter().enumerate() {
            let trained_count = match first_copies[index] {
                first if first < index && merges_copies => {
                    inventory.samples[first].count_trained_characters()
                }
                _ => {
                    let trained_count = boundary.min(file.character_count);
                    boundary -= trained_count;
                    trained_count
                }
            };
            inventory.samples[index] = file.to_record(namer, trained_count);
        }
        inventory
    }

    /// Turns the records of `assignment` into spans.
    pub(super) fn select_spans(&self, mut assignment: Assignment) -> Result<Selection<'_>, Error> {
        let (mut training, mut validation, mut excluded_count) = (Vec::new(), Vec::new(), 0);
        let token_boundary = assignment.split.token_boundary;
        for (record, &index) in assignment.split.samples.iter().zip(&assignment.indices) {
            let Some(file) = index.map(|index| &self.files[index]) else {
                continue;
            };
            let boundary = record.count_trained_characters().min(file.character_count);
            if record.role == Role::Duplicate {
                excluded_count += file.character_count;
                continue;
            }
            training.extend((boundary > 0).then(|| file.slice(0..boundary)));
            let remainder = boundary..file.character_count;
            validation.extend((!remainder.is_empty()).then(|| file.slice(remainder)));
        }
        if let ancestors @ [_, ..] = &assignment.split.ancestors[..] {
            excluded_count += count_characters(&validation);
            validation = self.exclude_trained(&validation, ancestors.iter())?.0;
            excluded_count -= count_characters(&validation);
        }
        assignment.summary.excluded_count = excluded_count;
        Ok(Selection {
            training,
            validation,
            assignment,
            token_boundary,
        })
    }

    fn select_untrained(&self, stored: &Split) -> Result<Selection<'_>, Error> {
        let stored_contents = stored.samples.iter().map(|record| record.content);
        let mut selection = match stored.token_boundary {
            Some(_) if stored_contents.eq(self.files.iter().map(|file| file.content)) => {
                self.select_spans(self.create_inventory().resume_split(stored)?)?
            }
            _ => {
                let first = usize::from(self.has_validation()) * self.training_count;
                let candidates = self.files[first..].iter();
                let candidates: Vec<_> =
                    candidates.map(|f| f.slice(0..f.character_count)).collect();
                let (validation, own_count) =
                    self.exclude_trained(&candidates, stored.lineage())?;
                let mut assignment = self.create_inventory().into_assignment(None);
                assignment.summary = SplitSummary {
                    new_count: count_characters(&validation) - own_count,
                    excluded_count: count_characters(&candidates) - count_characters(&validation),
                    ..SplitSummary::default()
                };
                Selection {
                    training: Vec::new(),
                    validation,
                    assignment,
                    token_boundary: None,
                }
            }
        };
        selection.assignment.summary.excluded_count += count_characters(&selection.training);
        Ok(selection)
    }

    /// Returns the parts of `spans` that none of `runs` trained on, and how many of their
    /// characters the first run validates on.
    fn exclude_trained<'a, 'b>(
        &self,
        spans: &[Span<'a>],
        runs: impl Iterator<Item = &'b Split>,
    ) -> Result<(Vec<Span<'a>>, usize), Error> {
        let documents: Vec<_> = spans.iter().map(|span| span.document).collect();
        let overlaps = find_overlaps(&documents, self.create_namer(), runs)?;
        let (mut untrained, mut own_count) = (Vec::new(), 0);
        for (span, overlap) in spans.iter().zip(overlaps) {
            let own = overlap.validation.clone();
            for part in overlap.subtract_from(span) {
                let shared = part.characters.start.max(own.start)..part.characters.end.min(own.end);
                own_count += shared.len();
                untrained.push(part);
            }
        }
        Ok((untrained, own_count))
    }
}

impl Selection<'_> {
    /// Adds the blocks of the training spans to the split, unless it has them.
    pub(super) fn index_training_text(&mut self) -> Result<(), Error> {
        if self.assignment.split.text_blocks.is_none() {
            let mut index = BlockIndex::new(count_characters(&self.training));
            for span in &self.training {
                span.inspect(index.index_passage(span.characters.len()))?;
            }
            self.assignment.split.text_blocks = Some(index);
        }
        Ok(())
    }
}

impl SampleRecord {
    fn count_trained_characters(&self) -> usize {
        self.text.unwrap_or_default().trained_count
    }
}
