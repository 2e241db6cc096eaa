//! A device as the user names it.

use std::str::FromStr;

/// Which device to use. It parses from `auto`, `cuda`, `cuda:N`, `wgpu` and `cpu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// The fastest that works.
    #[default]
    Auto,
    /// The NVIDIA card of this number.
    Cuda(usize),
    /// The best wgpu adapter, even a software one.
    Wgpu,
    /// The CPU.
    Cpu,
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda(0)),
            "wgpu" => Ok(Self::Wgpu),
            "cpu" => Ok(Self::Cpu),
            other => other
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok().map(Self::Cuda))
                .ok_or("expected auto, cuda, cuda:N, wgpu or cpu"),
        }
    }
}
