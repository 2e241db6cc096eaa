//! What can go wrong on a device.

/// A failure that the caller can report or act on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device that was asked for is absent or cannot be used.
    #[error("{0}")]
    Unavailable(String),
    /// The device refused an allocation.
    #[error(
        "the device is out of memory ({0}): another program may have taken it, or the budget is more than is free"
    )]
    OutOfMemory(String),
    /// One tensor is larger than the device's largest buffer.
    #[error(
        "a tensor of {} MiB passes this device's limit of {} MiB for one buffer: use a smaller batch",
        bytes.div_ceil(1 << 20),
        limit >> 20
    )]
    TensorTooLarge {
        /// The tensor's size.
        bytes: u64,
        /// The device's limit.
        limit: u64,
    },
    /// So is one of the model's own, whatever the batch.
    #[error(
        "a weight of {} MiB passes this device's limit of {} MiB for one buffer: use another device",
        bytes.div_ceil(1 << 20),
        limit >> 20
    )]
    WeightTooLarge {
        /// The size of the weight, or of its optimiser state.
        bytes: u64,
        /// The device's limit.
        limit: u64,
    },
    /// A batch has more samples than a GPU's grid of threads.
    #[error("a batch passes the limit of {limit} samples on a GPU")]
    TooManySamples {
        /// The most that it may have.
        limit: usize,
    },
    /// A step did other work than when its memory was laid out.
    #[error(
        "the step ran other operations than the first time on the same shapes: \
         turn `replay` off for a model whose control flow changes"
    )]
    NotRepeatable,
    /// A kernel or a copy failed.
    #[error("the device failed: {0}")]
    Device(String),
}

impl Error {
    /// CubeCL reports every kernel that a failure kept from running. Only the causes are kept.
    pub(crate) fn device(report: impl std::fmt::Display) -> Self {
        const CHAIN: [&str; 7] = [
            "Several failures",
            "The bytes were never written",
            "skipped `",
            "Caused by:",
            "Asked at:",
            "Backtrace:",
            "No backtrace",
        ];
        let (report, mut causes) = (report.to_string(), Vec::new());
        for line in report.lines().map(str::trim) {
            let is_chain = CHAIN.iter().any(|start| line.starts_with(start));
            if !(is_chain || line.is_empty() || causes.contains(&line)) && causes.len() < 8 {
                causes.push(line);
            }
        }
        let exhausted = ["out of device memory", "CUDA_ERROR_OUT_OF_MEMORY"];
        match causes
            .iter()
            .find(|cause| exhausted.iter().any(|words| cause.contains(words)))
        {
            Some(cause) => Self::OutOfMemory(cause.to_string()),
            None => Self::Device(causes.join(" ")),
        }
    }
}
