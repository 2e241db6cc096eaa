//! How a parameter and its optimiser state are stored.
//!
//! A bf16 weight is the upper half of its f32 master weight, rounded. The lower half is stored
//! apart, so the master is exact and takes no more room than f32 alone. An f16 weight is a rounded
//! copy of its master. For the compact form, see [`compact`].

use burn::tensor::{DType, Shape, TensorData};
use cubecl::prelude::*;
use rayon::prelude::*;

use super::{Rule, Slot, compact};
use crate::{Error, raw::Raw};

/// The form of a [`Slot`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// Of the weight that layers read: f32, or on a GPU bf16 or f16.
    pub dtype: DType,
    /// The optimiser's.
    pub rule: Rule,
    /// Whether each moment, and what a 16-bit weight lacks of its master, is rounded to a byte.
    pub compact: bool,
}

impl Format {
    /// The tensors that hold a weight of this shape, in the order of [`encode`](Self::encode).
    pub fn weights(self, shape: &Shape) -> Vec<(Shape, DType)> {
        let rest = match (self.dtype, self.compact) {
            (DType::F32, _) => None,
            (_, true) => Some(compact::bytes(shape)),
            (DType::BF16, _) => Some((shape.clone(), DType::U16)),
            _ => Some((shape.clone(), DType::F32)),
        };
        [(shape.clone(), self.dtype)]
            .into_iter()
            .chain(rest)
            .collect()
    }

    /// The tensors that hold its moments. They start as zeros, and have 32-bit elements.
    pub fn moments(self, shape: &Shape) -> Vec<(Shape, DType)> {
        let count = 1 + usize::from(self.rule != Rule::Momentum);
        match self.compact {
            true => [
                vec![compact::bytes(shape); count],
                vec![compact::scales(shape)],
            ]
            .concat(),
            false => vec![(shape.clone(), DType::F32); count],
        }
    }

    /// The [`weights`](Self::weights) for f32 master weights.
    pub fn encode(self, master: TensorData) -> Vec<TensorData> {
        let shape = master.shape().clone();
        match (self.dtype, self.compact) {
            (DType::F32, _) => vec![master],
            (dtype, true) => compact::encode(&master, dtype).into(),
            (DType::BF16, _) => {
                let halves = floats(&master)
                    .par_iter()
                    .map(|weight| split(weight.to_bits()));
                let (upper, lower): (Vec<_>, Vec<_>) = halves
                    .map(|(upper, lower)| (half::bf16::from_bits(upper as u16), lower as u16))
                    .unzip();
                vec![
                    TensorData::new(upper, shape.clone()),
                    TensorData::new(lower, shape),
                ]
            }
            (dtype, _) => vec![master.clone().convert_dtype(dtype), master],
        }
    }

    /// Reads the f32 master weight from its [`weights`](Self::weights).
    pub fn decode(self, weight: &Raw, rest: Option<&Raw>) -> Result<TensorData, Error> {
        let Some(rest) = rest else {
            return weight.read().wait();
        };
        let (weight, rest) = (weight.read().wait()?, rest.read().wait()?);
        let master = match (self.dtype, self.compact) {
            (_, true) => compact::decode(&weight, &rest),
            (DType::BF16, _) => {
                let halves = weight.iter::<half::bf16>().zip(rest.iter::<u16>());
                let bits = halves.map(|(upper, lower)| join(upper.to_bits().into(), lower.into()));
                bits.map(f32::from_bits).collect()
            }
            _ => return Ok(rest),
        };
        Ok(TensorData::new(master, weight.shape().clone()))
    }

    /// A slot on the next tensors, which must be the [`weights`](Self::weights) and then the
    /// [`moments`](Self::moments).
    ///
    /// # Panics
    /// If they are not.
    pub fn slot(self, tensors: &mut impl Iterator<Item = Raw>) -> Slot {
        let weight = tensors.next().expect("a slot has a weight");
        let shape = weight.shape().into();
        let mut layout = [self.weights(&shape), self.moments(&shape)]
            .concat()
            .into_iter();
        assert_eq!(layout.next(), Some((shape, weight.dtype())));
        let mut next = || {
            let tensor = tensors.next().expect("a slot has more tensors");
            assert_eq!(layout.next(), Some((tensor.shape().into(), tensor.dtype())));
            tensor
        };
        Slot {
            weight,
            rest: (self.dtype != DType::F32).then(&mut next),
            first: next(),
            second: (self.rule != Rule::Momentum).then(&mut next),
            scales: self.compact.then(next),
            format: self,
        }
    }
}

impl Slot {
    /// The weight that layers read.
    pub fn weight(&self) -> &Raw {
        &self.weight
    }

    /// The tensors of [`Format::weights`].
    pub fn weights_mut(&mut self) -> Vec<&mut Raw> {
        [&mut self.weight]
            .into_iter()
            .chain(&mut self.rest)
            .collect()
    }

    /// The tensors of [`Format::moments`].
    pub fn moments(&self) -> impl Iterator<Item = &Raw> {
        [&self.first]
            .into_iter()
            .chain(&self.second)
            .chain(&self.scales)
    }

    /// Its tensors, in the order in which [`Format::slot`] takes them.
    pub fn into_tensors(self) -> impl Iterator<Item = Raw> {
        [
            Some(self.weight),
            self.rest,
            Some(self.first),
            self.second,
            self.scales,
        ]
        .into_iter()
        .flatten()
    }

    /// Reads the f32 master weight.
    pub fn master(&self) -> Result<TensorData, Error> {
        self.format.decode(&self.weight, self.rest.as_ref())
    }
}

pub(super) fn floats(master: &TensorData) -> &[f32] {
    master.as_slice().expect("a master weight is f32")
}

/// The bits of an f32 as those of the nearest bf16, and the signed rest.
#[cube]
pub(super) fn split(bits: u32) -> (u32, u32) {
    // Rounding must not carry a NaN over into the sign.
    let finite = bits & 0x7fff_ffff <= 0x7f80_0000;
    let bits = select(finite, bits, 0x7fc0_0000u32);
    ((bits + 0x8000) >> 16, bits & 0xffff)
}

/// Undoes [`split`].
#[cube]
pub(super) fn join(upper: u32, lower: u32) -> u32 {
    ((upper - (lower >> 15)) << 16) | lower
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 10_000, ..crate::seeded() })]

        #[test]
        fn a_split_weight_is_exact_and_its_upper_half_is_the_nearest_bf16(bits: u32) {
            let (weight, (upper, lower)) = (f32::from_bits(bits), split(bits));
            let rounded = half::bf16::from_bits(upper as u16).to_f32();
            let nearest = half::bf16::from_f32(weight).to_f32();
            if weight.is_nan() {
                prop_assert!(rounded.is_nan() && f32::from_bits(join(upper, lower)).is_nan());
            } else {
                prop_assert_eq!(join(upper, lower), bits);
                prop_assert_eq!((rounded - weight).abs().to_bits(), (nearest - weight).abs().to_bits());
            }
        }
    }
}
