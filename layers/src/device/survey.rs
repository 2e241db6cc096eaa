//! What is installed, and what is missing for each path.

use std::path::PathBuf;

use burn::tensor::{Device, DeviceType};
use burn_cubecl::CubeDevice;
use cubecl::wgpu::WgpuDeviceKind;
use serde::Serialize;

use super::gpu_of;
use crate::cuda::libraries::{self, Card, Libraries};
use crate::memory::stock;

/// The drivers, libraries and devices of this machine. `None` stands for "not found". NVIDIA's
/// libraries are only looked for where there is a driver.
#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    /// The newest CUDA version that NVIDIA's driver runs.
    pub cuda_driver: Option<String>,
    /// The number of NVIDIA cards.
    pub cuda_cards: usize,
    /// The version of the compiler for Smolder's own kernels.
    pub nvrtc: Option<String>,
    /// The folder of the headers that it needs.
    pub cuda_headers: Option<PathBuf>,
    /// The version of cuDNN.
    pub cudnn: Option<String>,
    /// The version of cuBLASLt.
    pub cublaslt: Option<String>,
    /// wgpu's adapters, the best first.
    pub wgpu: Vec<Adapter>,
    /// The threads that the CPU kernels use.
    pub cpu_threads: usize,
}

/// A device that wgpu can use.
#[derive(Clone, Debug, Serialize)]
pub struct Adapter {
    /// Its name, if it could be opened.
    pub name: Option<String>,
    /// Whether it only imitates a GPU, on the CPU.
    pub software: bool,
}

impl Survey {
    /// Looks at this machine.
    pub fn take() -> Self {
        let found = libraries::found();
        let adapters = adapters().into_iter().map(|(device, software)| {
            let identity = std::panic::AssertUnwindSafe(|| {
                gpu_of(&device).inspect(stock::start);
                device.identity()
            });
            let identity = std::panic::catch_unwind(identity).ok().flatten();
            let name = identity.map(|identity| identity.name);
            Adapter { name, software }
        });
        Self {
            cuda_driver: found.driver.map(cuda_version),
            cuda_cards: found.cards.len(),
            nvrtc: found.nvrtc.map(cuda_version),
            cuda_headers: found.headers.clone(),
            cudnn: found.cudnn.map(dotted),
            cublaslt: found.cublas.map(dotted),
            wgpu: adapters.collect(),
            cpu_threads: rayon::current_num_threads(),
        }
    }
}

fn cuda_version(version: usize) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn dotted(v: usize) -> String {
    format!("{}.{}.{}", v / 10000, v / 100 % 100, v % 100)
}

/// The kind of a wgpu device, from the best at 0 to software at 3.
pub(super) fn grade(device: &Device) -> u8 {
    match gpu_of(device) {
        Some(CubeDevice::Wgpu(wgpu)) => match wgpu.kind {
            WgpuDeviceKind::DiscreteGpu(_) => 0,
            WgpuDeviceKind::IntegratedGpu(_) => 1,
            WgpuDeviceKind::Cpu => 3,
            _ => 2,
        },
        _ => 3,
    }
}

/// wgpu's devices, the best first, each with whether it is software.
pub(super) fn adapters() -> Vec<(Device, bool)> {
    let mut devices = Device::enumerate(DeviceType::Wgpu).into_vec();
    devices.sort_by_key(grade);
    let flagged = devices.into_iter().map(|device| {
        let software = grade(&device) == 3;
        (device, software)
    });
    flagged.collect()
}

/// Why card `index` cannot be used, with the remedy.
pub(super) fn cuda_obstacle(found: &Libraries, index: usize) -> Option<String> {
    let Some(driver) = found.driver else {
        return Some("CUDA needs NVIDIA's driver, which was not found: install it if this machine has an NVIDIA card".into());
    };
    let Some(card) = found.cards.get(index) else {
        let cards = found.cards.len();
        return Some(format!(
            "there is no cuda:{index}: NVIDIA's driver reports {cards} card(s)"
        ));
    };
    let toolkits = card.toolkits(driver);
    let [oldest, newest] = [*toolkits.start(), *toolkits.end()].map(cuda_version);
    let (suffix, compiler) = match toolkits.end() / 1000 {
        12 => ("-cu12", "nvcc"),
        _ => ("", "crt"),
    };
    let headers = format!("nvidia-cuda-runtime{suffix} nvidia-cuda-{compiler}{suffix}");
    Some(match found.nvrtc {
        _ if toolkits.is_empty() => format!(
            "NVIDIA's driver stops at CUDA {newest}: update it to one for CUDA {oldest} or later"
        ),
        None => format!(
            "CUDA needs NVRTC, which was not found: install the CUDA toolkit {newest}, \
             or `pip install 'nvidia-cuda-nvrtc{suffix}<{}' {headers}`",
            cuda_version(toolkits.end() + 10)
        ),
        Some(nvrtc) if !toolkits.contains(&nvrtc) => format!(
            "NVRTC {} was found, but this card and its driver need {oldest} to {newest}: \
             put such a version in its place",
            cuda_version(nvrtc)
        ),
        Some(_) if found.headers.is_none() => format!(
            "CUDA's headers were not found: point CUDA_PATH at a CUDA toolkit, \
             or leave it unset and `pip install {headers}`"
        ),
        Some(_) => return None,
    })
}

/// Why cuDNN cannot be used on `card`, with the remedy.
pub(super) fn cudnn_obstacle(
    found: &Libraries,
    card: Card,
    start: impl FnOnce() -> Result<(), String>,
) -> Option<String> {
    let problem = match found.cudnn {
        None => "9 was not found".into(),
        Some(version) if !card.runs_cudnn(version) => {
            format!("{} is too new for this card", dotted(version))
        }
        Some(_) => format!("9 did not start ({})", start().err()?),
    };
    let package = match card < Card::TURING {
        true => "'nvidia-cudnn-cu12<9.11'".into(),
        false => format!("nvidia-cudnn-cu{}", found.nvrtc.unwrap_or(12000) / 1000),
    };
    Some(format!(
        "cuDNN {problem}, so convolutions are slower: `pip install {package}` provides it"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The driver's CUDA version, the card, and NVRTC's version.
    fn machine(driver: usize, card: usize, nvrtc: Option<usize>) -> Libraries {
        Libraries {
            driver: Some(driver),
            cards: vec![Card(card)],
            nvrtc,
            headers: Some("include".into()),
            ..Libraries::default()
        }
    }

    #[test]
    fn each_missing_piece_is_named_in_one_line() {
        for (driver, card, nvrtc) in [(12080, 75, 12040), (13000, 61, 12090), (13000, 120, 13000)] {
            assert_eq!(cuda_obstacle(&machine(driver, card, Some(nvrtc)), 0), None);
        }
        let without_headers = Libraries {
            headers: None,
            ..machine(13000, 90, Some(13000))
        };
        for (found, index, expected) in [
            (Libraries::default(), 0, "NVIDIA's driver"),
            (machine(11080, 75, None), 0, "stops at CUDA 11.8"),
            (machine(12080, 75, Some(12040)), 1, "no cuda:1"),
            (machine(12040, 86, None), 0, "nvrtc-cu12<12.5"),
            (machine(13000, 86, None), 0, "nvrtc<13.1"),
            (machine(13000, 61, None), 0, "toolkit 12.9"),
            (machine(12080, 75, Some(13000)), 0, "need 12.0 to 12.8"),
            (machine(12080, 75, Some(11050)), 0, "NVRTC 11.5"),
            (machine(13000, 70, Some(13000)), 0, "need 12.0 to 12.9"),
            (machine(13000, 120, Some(12060)), 0, "need 12.8 to 13.0"),
            (without_headers, 0, "nvidia-cuda-crt"),
        ] {
            let line = cuda_obstacle(&found, index).expect(expected);
            assert!(line.contains(expected) && !line.contains('\n'), "{line}");
        }
    }

    #[test]
    fn cudnn_is_only_started_on_a_card_that_it_has_kernels_for() {
        let advice = |card, cudnn, start: Result<(), &str>| {
            let found = Libraries {
                cudnn,
                ..machine(13000, card, Some(12090))
            };
            cudnn_obstacle(&found, Card(card), || start.map_err(str::to_owned))
        };
        assert_eq!(advice(61, Some(91002), Ok(())), None);
        assert_eq!(advice(75, Some(91900), Ok(())), None);
        for (line, expected) in [
            (advice(75, None, Ok(())), "install nvidia-cudnn-cu12`"),
            (advice(61, None, Ok(())), "cu12<9.11"),
            (advice(70, Some(91100), Err("?")), "9.11.0 is too new"),
            (advice(80, Some(91100), Err("why")), "did not start (why)"),
        ] {
            assert!(line.as_ref().unwrap().contains(expected), "{line:?}");
        }
    }
}
