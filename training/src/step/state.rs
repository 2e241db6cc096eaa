//! A model taken apart: its structure, and its tensors, which wait on the host for a plan that fits.

use std::collections::BTreeMap;

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};
use smolder_layers::backend::{Content, Format, Raw, Var, place, placed_bytes, to_meta_model};
use smolder_layers::{keys, ranks::Ranks};

use super::resident::{Controls, Entry, Resident, Stored};
use super::shards::{owners, receive};
use crate::tasks::{Shapes, count_bytes, shared};
use crate::{Budget, Error, parameters};

/// What is kept on the device for each trained tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Storage {
    pub format: Format,
    /// Whether gradients are summed over the parts of a step.
    pub accumulates: bool,
    /// Whether the weights have an average.
    pub averages: bool,
}

/// The bytes of a [`Resident`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sizes {
    pub weights: u64,
    pub optimizer: u64,
    pub sums: u64,
    /// With alignment and the controls.
    pub total: u64,
}

/// One of the model's tensors, with tied ones once.
#[derive(PartialEq)]
struct Part {
    id: ParamId,
    trained: bool,
    /// Biases and norms are few and delicate, so they stay in f32. So does what is frozen.
    is_narrowed: bool,
    /// Tensors are stored with their dimensions in this order, which is the model's own layout.
    order: Vec<usize>,
    shape: Shape,
    /// The one rank that has its moments, if not all do.
    owner: Option<usize>,
    /// Whether that is another rank.
    is_mirrored: bool,
}

pub(super) struct State<M> {
    /// It holds no weights: on the CPU that would make an update copy them.
    skeleton: M,
    parts: Vec<Part>,
    /// For each tensor of the model, in its own order, the number of its part.
    numbers: Vec<usize>,
    /// The key of each part.
    keys: Vec<String>,
    /// Each part's master, and after a restore what else was [saved](Entry::saved), until they are
    /// placed.
    values: Vec<Vec<TensorData>>,
    /// False if the model's lazy weights were never initialized. It can then only be planned.
    has_values: bool,
}

impl Part {
    fn format(&self, storage: Storage) -> Format {
        match self.is_narrowed {
            true => storage.format,
            false => Format {
                dtype: DType::F32,
                compact: false,
                ..storage.format
            },
        }
    }

    /// Running statistics cannot be told from frozen vectors, whose average stays as it is.
    fn has_average(&self, storage: Storage) -> bool {
        storage.averages && (self.trained || self.order.len() == 1)
    }

    /// Those that a save holds, on whichever rank they are.
    fn moments(&self, storage: Storage) -> Shapes {
        let moments = || self.format(storage).moments(&self.shape);
        self.trained.then(moments).unwrap_or_default()
    }

    /// Its weights, its moments, the sum of its gradients, and its average.
    fn layout(&self, storage: Storage) -> [Shapes; 4] {
        let format = self.format(storage);
        let moments = (!self.is_mirrored).then(|| self.moments(storage));
        let sum = (self.trained && storage.accumulates).then(|| (self.shape.clone(), DType::F32));
        let average = self
            .has_average(storage)
            .then(|| (self.shape.clone(), DType::F32));
        let mut weights = format.weights(&self.shape);
        // Only an update needs the master.
        weights.truncate(if self.trained { 2 } else { 1 });
        [
            weights,
            moments.unwrap_or_default(),
            sum.into_iter().collect(),
            average.into_iter().collect(),
        ]
    }
}

impl<M: Module> State<M> {
    /// Without `has_values`, no lazy weight is initialized, and only the shapes are kept.
    pub fn adopt(model: M, device: &Device, trains: bool, has_values: bool) -> Result<Self, Error> {
        let model = if has_values {
            model
        } else {
            to_meta_model(model)
        };
        // From here on the running statistics are not shared with the caller's clones.
        let own = model.valid().train();
        drop(model);
        let (shapes, tensors) = (keys::shapes(&own), parameters::list(&own));
        let nothing = || Tensor::<1>::empty([0], &Device::flex()).into();
        // Emptied first, so that a tensor that nothing else holds need not be copied.
        let skeleton = parameters::replace(own, |_, _| nothing()).to_device(device);
        let mut state = Self {
            skeleton,
            parts: Vec::new(),
            numbers: Vec::new(),
            keys: Vec::new(),
            values: Vec::new(),
            has_values,
        };
        for ((key, _), (id, tensor)) in shapes.into_iter().zip(tensors) {
            let (is_weight, tensor) = (tensor.is_tracked(), tensor.into_raw());
            let order = tensor.memory_order();
            let tensor = tensor.permute(&order);
            let shape = tensor.shape().into();
            let master = has_values.then(|| tensor.dense(DType::F32).into_data());
            // A GPU is handed a clone, which then costs nothing.
            let master = match master.transpose()? {
                Some(master) if *device != Device::flex() => Some(shared(master)),
                master => master,
            };
            let (trained, is_narrowed) = (trains && is_weight, is_weight && order.len() > 1);
            let part = Part {
                id,
                trained,
                is_narrowed,
                order,
                shape,
                owner: None,
                is_mirrored: false,
            };
            // A copy that was frozen or changed keeps its id, so that alone does not make it a twin.
            let mut others = state.parts.iter().zip(&state.values);
            let twin = others.position(|(other, values)| {
                is_weight && *other == part && values.first() == master.as_ref()
            });
            state.numbers.push(twin.unwrap_or(state.parts.len()));
            if twin.is_none() {
                state.parts.push(part);
                state.keys.push(key);
                state.values.push(master.into_iter().collect());
            }
        }
        Ok(state)
    }

    /// Returns the bytes of the weights in f32.
    pub fn master_bytes(&self) -> u64 {
        let counts = self.parts.iter().map(|part| part.shape.num_elements());
        (counts.sum::<usize>() * size_of::<f32>()) as u64
    }

    /// Returns the bytes that [`export`](Self::export) gives on rank 0.
    pub fn export_bytes(&self, storage: Storage) -> u64 {
        let extra = |part: &Part| {
            let [.., average] = part.layout(storage);
            count_bytes(&part.moments(storage)) + count_bytes(&average)
        };
        self.master_bytes() + self.parts.iter().map(extra).sum::<u64>()
    }

    fn check_values(&self) -> Result<(), Error> {
        match self.has_values {
            true => Ok(()),
            false => Err(Error::WeightsNotInitialized(Budget(self.master_bytes()))),
        }
    }

    /// Takes the values of rank 0. If any rank has none, no rank keeps its own.
    pub fn follow(&mut self, ranks: &Ranks) {
        if ranks.any(!self.has_values) {
            self.has_values = false;
            return self.values.clear();
        }
        for (part, values) in self.parts.iter().zip(&mut self.values) {
            let like = (part.shape.clone(), DType::F32);
            values[0] = receive(ranks, Some(&values[0]), 0, like);
        }
    }

    /// Deals the trained tensors out among the ranks.
    pub fn shard(&mut self, ranks: &Ranks) {
        let trained = self.parts.iter_mut().filter(|part| part.trained);
        let trained: Vec<_> = trained.collect();
        let sizes = trained.iter().map(|part| part.shape.num_elements());
        let owners = owners(&sizes.collect::<Vec<_>>(), ranks.count());
        for (part, owner) in trained.into_iter().zip(owners) {
            (part.owner, part.is_mirrored) = (Some(owner), owner != ranks.rank());
        }
    }

    /// The key of tensor number `number` of those that are saved for a part.
    fn key(part: &str, number: usize) -> String {
        if number == 0 {
            part.to_owned()
        } else {
            format!("{part}#{number}")
        }
    }

    /// On rank 0 the whole state, with the moments that other ranks send it. On those, nothing.
    pub fn export(
        &self,
        resident: &Resident,
        storage: Storage,
        ranks: &Ranks,
    ) -> Result<BTreeMap<String, TensorData>, Error> {
        let mut tensors = BTreeMap::new();
        for ((part, key), entry) in self.parts.iter().zip(&self.keys).zip(&resident.entries) {
            let is_needed = ranks.leads() || part.owner == Some(ranks.rank());
            let saved = is_needed.then(|| entry.saved()).transpose()?;
            let mut saved = saved.unwrap_or_default();
            if let Some(owner @ 1..) = part.owner {
                for (number, like) in (1..).zip(part.moments(storage)) {
                    let own = saved.get(number).filter(|_| !part.is_mirrored);
                    let moment = receive(ranks, own, owner, like);
                    if ranks.leads() {
                        saved.insert(number, moment);
                    }
                }
            }
            let saved = saved.into_iter().enumerate().filter(|_| ranks.leads());
            tensors.extend(saved.map(|(number, data)| (Self::key(key, number), data)));
        }
        Ok(tensors)
    }

    /// Takes what [`export`](Self::export) gave, for the next placement.
    pub fn import(
        &mut self,
        mut tensors: BTreeMap<String, TensorData>,
        storage: Storage,
    ) -> Result<(), Error> {
        let values = self.parts.iter().zip(&self.keys).map(|(part, key)| {
            let ([.., average], moments) = (part.layout(storage), part.moments(storage));
            let unwanted = 1..1 + usize::from(part.is_mirrored) * moments.len();
            let wanted = [(part.shape.clone(), DType::F32)]
                .into_iter()
                .chain(moments)
                .chain(average);
            let found = wanted.enumerate().map(|(number, (shape, dtype))| {
                let key = Self::key(key, number);
                match tensors.remove(&key) {
                    Some(data) if *data.shape() == shape && data.dtype() == dtype => Ok(data),
                    Some(data) => Err(Error::Changed(format!(
                        "{key} was {:?}, and is {shape:?}",
                        data.shape()
                    ))),
                    None => Err(Error::Changed(format!("{key} was not saved"))),
                }
            });
            let mut found = found.collect::<Result<Vec<_>, _>>()?;
            found.drain(unwanted);
            Ok(found)
        });
        let values = values.collect::<Result<_, Error>>()?;
        if let Some((key, _)) = tensors.pop_first() {
            return Err(Error::Changed(format!("{key} was saved, and is gone")));
        }
        (self.values, self.has_values) = (values, true);
        Ok(())
    }

    /// The tensors that [`arrange`](Self::arrange) takes.
    pub fn layout(&self, storage: Storage) -> Shapes {
        let controls = Controls::blank().map(|data| (data.shape().clone(), data.dtype()));
        let parts = self
            .parts
            .iter()
            .flat_map(|part| part.layout(storage).concat());
        controls.into_iter().chain(parts).collect()
    }

    pub fn sizes(&self, storage: Storage, device: &Device) -> Result<Sizes, Error> {
        let [weights, moments, sums, averages] = [0, 1, 2, 3].map(|kind| {
            let parts = self.parts.iter();
            parts
                .map(|part| count_bytes(&part.layout(storage)[kind]))
                .sum()
        });
        let total = placed_bytes(device, &self.layout(storage))?;
        Ok(Sizes {
            weights,
            optimizer: moments + averages,
            sums,
            total,
        })
    }

    pub fn arrange(&self, storage: Storage, tensors: Vec<Raw>) -> Resident {
        let mut tensors = tensors.into_iter();
        let controls = Controls::new(&mut tensors);
        let entries = self.parts.iter().map(|part| {
            let format = part.format(storage);
            let stored = match (part.trained, part.is_mirrored) {
                (false, _) => Stored::Fixed(tensors.next().expect("the tensors follow the layout")),
                (true, false) => Stored::Trained(format.slot(&mut tensors)),
                (true, true) => {
                    let weights = tensors.by_ref().take(format.weights(&part.shape).len());
                    Stored::Mirrored(format, weights.collect())
                }
            };
            let has_sum = part.trained && storage.accumulates;
            Entry {
                stored,
                sum: has_sum.then(|| tensors.next()).flatten(),
                owner: part.owner,
                order: part.order.clone(),
                average: part.has_average(storage).then(|| tensors.next()).flatten(),
                has_summed: false,
            }
        });
        Resident {
            entries: entries.collect(),
            controls,
        }
    }

    /// Moves the tensors to the device.
    pub fn place(&mut self, storage: Storage, device: &Device) -> Result<Resident, Error> {
        self.check_values()?;
        let zeros = |(shape, dtype)| Content::Zeros(shape, dtype);
        // A GPU may refuse them, and then the model must still be there.
        let values = match *device == Device::flex() {
            true => std::mem::take(&mut self.values),
            false => self.values.clone(),
        };
        let mut data = Vec::from(Controls::blank().map(Content::from));
        for (part, values) in self.parts.iter().zip(values) {
            let ([weights, moments, sum, average], mut values) =
                (part.layout(storage), values.into_iter());
            let master = values.next().expect("a part has its master");
            let moments: Vec<_> = moments
                .into_iter()
                .map(|moment| values.next().map_or_else(|| zeros(moment), Content::from))
                .collect();
            let average = average
                .first()
                .map(|_| values.next().unwrap_or_else(|| master.clone()));
            data.extend(
                part.format(storage)
                    .encode(master)
                    .into_iter()
                    .take(weights.len())
                    .map(Content::from),
            );
            data.extend(
                moments
                    .into_iter()
                    .chain(sum.into_iter().map(zeros))
                    .chain(average.map(Content::from)),
            );
        }
        let resident = self.arrange(storage, place(device, data)?);
        self.values = Vec::new();
        Ok(resident)
    }

    pub fn skeleton(&self) -> &M {
        &self.skeleton
    }

    /// The model on these tensors, one for each part. Its running statistics are its own.
    pub fn bind(&self, tensors: &[Var]) -> M {
        let mut numbers = self.numbers.iter();
        parameters::replace(self.skeleton.valid().train(), |_, _| {
            tensors[*numbers.next().expect("the skeleton is the model's")].clone()
        })
    }

    /// Each tensor of a model that [`bind`](Self::bind) gave, with the number of its part.
    pub fn unbind(&self, model: M) -> impl Iterator<Item = (usize, Raw)> {
        let tensors = parameters::list(&model.valid()).into_iter();
        self.numbers
            .iter()
            .copied()
            .zip(tensors.map(|(_, tensor)| tensor.into_raw()))
    }

    pub fn snapshot(&self, resident: Option<&Resident>, storage: Storage) -> Result<M, Error> {
        self.check_values()?;
        let cpu = Device::flex();
        let masters = match resident {
            Some(resident) => resident
                .entries
                .iter()
                .map(Entry::result)
                .collect::<Result<_, _>>()?,
            None => place(
                &cpu,
                self.parts
                    .iter()
                    .zip(&self.values)
                    .map(|(part, values)| {
                        values[if part.has_average(storage) {
                            values.len() - 1
                        } else {
                            0
                        }]
                        .clone()
                    })
                    .collect(),
            )?,
        };
        let tensors = masters.into_iter().zip(&self.parts);
        let tensors =
            tensors.map(|(value, part)| Var::leaf(value.unpermute(&part.order), &cpu, false));
        Ok(self
            .bind(&tensors.collect::<Vec<_>>())
            .valid()
            .to_device(&cpu))
    }
}
