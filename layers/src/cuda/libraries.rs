//! Finds NVIDIA's libraries, where the system puts them or in NVIDIA's pip and conda packages.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::LazyLock;

use burn_cubecl::CubeDevice;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};
use cudarc::{cublaslt, cudnn, driver, nvrtc};

use super::{headers, places};

/// A card's compute capability, as 10 × major + minor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Card(pub usize);

impl Card {
    /// CUDA 13 and cuDNN 9.11 left those before it behind.
    pub const TURING: Self = Self(75);
    /// The first that computes in bf16, and that cuDNN fuses attention for.
    pub const AMPERE: Self = Self(80);
    /// Its matrix units take 64 rows at a time.
    pub const HOPPER: Self = Self(90);
    pub const BLACKWELL: Self = Self(100);

    /// The CUDA versions whose compiler knows this card, and writes PTX that `driver` reads.
    pub fn toolkits(self, driver: usize) -> RangeInclusive<usize> {
        match self {
            _ if self < Self::TURING => 12000..=driver.min(12090),
            _ if self < Self::BLACKWELL => 12000..=driver,
            _ => 12080..=driver,
        }
    }

    pub fn runs_cudnn(self, version: usize) -> bool {
        self >= Self::TURING || version < 91100
    }

    fn numbered(index: i32) -> Result<Self, driver::DriverError> {
        let card = driver::result::device::get(index)?;
        // SAFETY: the driver has just handed out the card.
        let ask = |what| unsafe { driver::result::device::get_attribute(card, what) };
        Ok(Self((10 * ask(MAJOR)? + ask(MINOR)?) as usize))
    }
}

/// The version of each library that could be loaded, in the library's own numbering.
#[derive(Debug, Default)]
pub(crate) struct Libraries {
    /// 1000 × major + 10 × minor, as for `nvrtc`.
    pub driver: Option<usize>,
    pub cards: Vec<Card>,
    pub nvrtc: Option<usize>,
    /// Where NVRTC will look for CUDA's headers, if they are there.
    pub headers: Option<PathBuf>,
    /// 10000 × major + 100 × minor + patch, as for `cublas`. At least version 9.
    pub cudnn: Option<usize>,
    pub cublas: Option<usize>,
}

pub(crate) fn found() -> &'static Libraries {
    static FOUND: LazyLock<Libraries> = LazyLock::new(search);
    &FOUND
}

/// The version of cuDNN, if it has kernels for the card of `device`, and that is `oldest` or later.
pub(super) fn cudnn_for(device: &CubeDevice, oldest: Card) -> Option<usize> {
    let index = device.client().service_id().device.index_id;
    let card = found().cards.get(usize::from(index))?;
    let is_fit = |&version: &usize| *card >= oldest && card.runs_cudnn(version);
    found().cudnn.filter(is_fit)
}

fn search() -> Libraries {
    // SAFETY: NVIDIA's libraries may be loaded at any time, and each version is only asked for
    // once its library is known to be there.
    unsafe {
        let mut driver = 0;
        if !driver::sys::is_culib_present()
            || driver::sys::cuDriverGetVersion(&mut driver)
                .result()
                .is_err()
        {
            return Libraries::default();
        }
        let cards = 0..driver::CudaContext::device_count().unwrap_or(0);
        let cards: Vec<_> = cards
            .map(|index| Card::numbered(index).unwrap_or_default())
            .collect();
        let (driver, best) = (driver as usize, cards.iter().max());
        let newest = best.map_or(driver, |card| *card.toolkits(driver).end());
        let versions: Vec<_> = (12..=newest / 1000).rev().collect();
        let load = |present: unsafe fn() -> bool, names: &dyn Fn(usize) -> Vec<String>| {
            present() || (versions.iter().any(|&version| preload(&names(version))) && present())
        };
        let nvrtc = load(nvrtc::sys::is_culib_present, &|version| {
            vec![
                format!("libnvrtc-builtins.so.{version}.*"),
                format!("libnvrtc.so.{version}"),
            ]
        });
        let cublas = load(cublaslt::sys::is_culib_present, &|version| {
            vec![format!("libcublasLt.so.{version}")]
        });
        let cudnn = load(cudnn::sys::is_culib_present, &|_| {
            vec!["libcudnn.so.9".into()]
        });
        Libraries {
            driver: Some(driver),
            cards,
            nvrtc: nvrtc.then(|| {
                let (mut major, mut minor) = (0, 0);
                nvrtc::sys::nvrtcVersion(&mut major, &mut minor);
                (1000 * major + 10 * minor) as usize
            }),
            headers: headers::in_use(),
            cublas: cublas.then(|| cublaslt::sys::cublasLtGetVersion()),
            cudnn: cudnn
                .then(|| cudnn::sys::cudnnGetVersion())
                .filter(|&v| v >= 90000),
        }
    }
}

/// Loads the files that match `names` from the first folder that has them all. From then on the
/// system's loader finds them by name.
pub(super) fn preload(names: &[String]) -> bool {
    let patterns = ["lib64", "lib", "lib/python3*/*-packages/nvidia/*/lib"];
    let roots = places::roots();
    let mut folders = roots
        .iter()
        .flat_map(|root| places::inside(root, &patterns));
    folders.any(|folder| {
        let files: Option<Vec<_>> = names
            .iter()
            .map(|name| places::inside(&folder, &[name]).into_iter().next())
            .collect();
        files.is_some_and(|files| {
            // SAFETY: as in `search`. The libraries are never unloaded.
            let load = |file| unsafe { libloading::Library::new(file) }.map(std::mem::forget);
            files.iter().all(|file| load(file).is_ok())
        })
    })
}
