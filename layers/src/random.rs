//! Random keys that come out the same when a block runs again.
//!
//! Burn's generator can be seeded but not saved, and a CUDA graph freezes a kernel's arguments. So
//! a draw's key has two parts: its place in the model, which is the same in every step, and the
//! step's own key, which is read from the device.

use std::cell::RefCell;

use burn::tensor::{Device, Distribution, Tensor, TensorData};

use crate::raw::Raw;

/// The source of the draws of a step, a block or a layer.
#[derive(Clone, Debug)]
pub struct Stream {
    pub(crate) place: u64,
    /// The step's key, and the tensor that holds its [words](Self::words).
    pub(crate) step: Option<(u64, Raw)>,
}

// The streams that this thread is inside, each with the number of those that it has handed out.
thread_local!(static OPEN: RefCell<Vec<(Stream, u64)>> = const { RefCell::new(Vec::new()) });

/// Burn has one generator for all threads, so those that seed it take turns.
static GENERATOR: std::sync::Mutex<()> = std::sync::Mutex::new(());

/// A key for each index, by SplitMix64.
pub(crate) fn derive(key: u64, index: u64) -> u64 {
    let mut z = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// A key from the device's generator.
pub(crate) fn drawn_key(device: &Device) -> u64 {
    let device = device.clone().without_autodiff();
    let noise = Tensor::<1>::random([8], Distribution::Default, &device).into_data();
    let bits = noise.iter::<f32>().map(f32::to_bits);
    bits.fold(0, |key, bits| derive(key, bits.into()))
}

impl Stream {
    /// What a step's tensor must hold while step number `step` runs.
    pub fn words(seed: u64, step: u64) -> TensorData {
        let key = derive(seed, step);
        TensorData::from([key as i32, (key >> 32) as i32])
    }

    /// The stream of a step, whose [`words`](Self::words) are in `tensor`.
    pub fn of_step(seed: u64, step: u64, tensor: Raw) -> Self {
        let step = Some((derive(seed, step), tensor));
        Self { place: 0, step }
    }

    /// The same step's stream on rank `rank`, which draws other numbers from the same words.
    #[must_use]
    pub fn on_rank(self, rank: usize) -> Self {
        let place = rank as u64;
        Self { place, ..self }
    }

    /// The next stream inside the open one. If none is open it comes from the device's generator,
    /// so that the user's seed still counts.
    pub fn next(device: &Device) -> Self {
        let inner = OPEN.with_borrow_mut(|open| {
            let (outer, count) = open.last_mut()?;
            *count += 1;
            let place = derive(outer.place, *count);
            Some(Self {
                place,
                ..outer.clone()
            })
        });
        inner.unwrap_or_else(|| Self {
            place: drawn_key(device),
            step: None,
        })
    }

    /// Runs `work` with this stream open, and Burn's generator seeded from it for stock layers.
    pub fn during<R>(&self, device: &Device, work: impl FnOnce() -> R) -> R {
        let outermost = OPEN.with_borrow(Vec::is_empty);
        let _turn = outermost.then(|| crate::lock(&GENERATOR));
        device.seed(self.key());
        OPEN.with_borrow_mut(|open| open.push((self.clone(), 0)));
        scopeguard::defer!(drop(OPEN.with_borrow_mut(Vec::pop)));
        work()
    }

    /// After a second run, Burn's generator would go on to repeat what followed the first.
    pub fn move_on(&self, device: &Device) {
        let place = derive(self.place, 0);
        Self {
            place,
            ..self.clone()
        }
        .during(device, || ());
    }

    fn key(&self) -> u64 {
        derive(self.place, self.step.as_ref().map_or(0, |step| step.0))
    }
}
