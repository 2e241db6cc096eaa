//! The devices under test, and comparisons.

pub mod formula;
pub mod threads;

use std::sync::{LazyLock, Mutex, PoisonError};

use burn::tensor::{DType, Device, Tensor};
use smolder_layers::backend::Raw;
use smolder_layers::device::{Choice, Options, Selection, cache_kernels, select};
use smolder_training::Precision;

/// A device, and one way of computing on it.
pub struct Target {
    pub name: String,
    pub device: Device,
    pub precision: Precision,
    pub cudnn: bool,
    /// Whether f32 convolutions may round their operands to TF32, as they do by default on CUDA.
    pub tf32: bool,
}

impl Target {
    pub fn dtype(&self) -> DType {
        match self.precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
            Precision::F16 => DType::F16,
        }
    }

    pub fn is_cpu(&self) -> bool {
        self.device == Device::flex()
    }

    pub fn is_cuda(&self) -> bool {
        self.name.starts_with("cuda")
    }

    pub fn is_wgpu(&self) -> bool {
        self.name.starts_with("wgpu")
    }

    pub fn is_gpu(&self) -> bool {
        !self.is_cpu()
    }

    pub fn is_cudnn_bf16(&self) -> bool {
        self.is_cuda() && self.cudnn && self.precision == Precision::Bf16
    }

    /// Whether this is Mesa's software Vulkan, which would take minutes over a large model.
    pub fn is_software_gpu(&self) -> bool {
        self.name.contains("llvmpipe")
    }

    /// The CPU, or a GPU that is not emulated.
    pub fn is_hardware(&self) -> bool {
        !self.is_software_gpu()
    }

    pub fn is_f16(&self) -> bool {
        self.precision == Precision::F16
    }

    pub fn is_16_bit(&self) -> bool {
        self.precision != Precision::F32
    }

    /// Whether every operand keeps the full precision of f32.
    pub fn is_full_precision(&self) -> bool {
        self.precision == Precision::F32 && !self.tf32
    }
}

/// Uses cuDNN if asked, unless `SMOLDER_TEST_NO_CUDNN` is set.
fn compute_with(cudnn: bool, tf32: bool) {
    let cudnn = cudnn && std::env::var_os("SMOLDER_TEST_NO_CUDNN").is_none();
    Options { cudnn, tf32 }.apply();
}

static DEVICES: LazyLock<Vec<Selection>> = LazyLock::new(|| {
    compute_with(true, false);
    // On CUDA, compiling takes most of the tests' time.
    cache_kernels();
    match std::env::var("SMOLDER_TEST_DEVICES") {
        Ok(list) => list
            .split(',')
            .map(|name| select(name.parse().unwrap()).unwrap())
            .collect(),
        Err(_) => [Choice::Cpu, Choice::Wgpu]
            .into_iter()
            .flat_map(select)
            .collect(),
    }
});

/// Each precision of the device, on CUDA with and without cuDNN, and there in f32 also with TF32.
fn list_targets(selection: &Selection) -> Vec<Target> {
    let modes = [
        (Precision::F32, false, true),
        (Precision::F32, true, selection.name.starts_with("cuda")),
        (Precision::Bf16, false, selection.bf16),
        (Precision::F16, false, selection.f16),
    ];
    let mut targets = Vec::new();
    for (precision, tf32, _) in modes.into_iter().filter(|&(.., is_supported)| is_supported) {
        for &cudnn in &[true, false][..=usize::from(selection.kernels == "cuDNN")] {
            targets.push(Target {
                name: format!("{} {precision} cudnn={cudnn} tf32={tf32}", selection.name),
                device: selection.device.clone(),
                precision,
                cudnn,
                tf32,
            });
        }
    }
    targets
}

/// Runs `test` on each target that `is_applicable` accepts, and fails if there is none. A test that
/// needs a particular device must therefore be ignored without it, by a `cfg` of `build.rs`.
pub fn on_paths_where(is_applicable: impl Fn(&Target) -> bool, test: impl Fn(&Target)) {
    alone(|| {
        let targets = DEVICES.iter().flat_map(list_targets);
        let targets: Vec<_> = targets.filter(is_applicable).collect();
        assert!(
            !targets.is_empty(),
            "no device in SMOLDER_TEST_DEVICES can run this test"
        );
        for target in targets {
            compute_with(target.cudnn, target.tf32);
            test(&target);
        }
    });
}

/// Runs `test` on every target of every device.
pub fn on_each_path(test: impl Fn(&Target)) {
    on_paths_where(|_| true, test);
}

/// As [`on_paths_where`], once on each device, in f32 without TF32.
pub fn on_devices_where(is_applicable: impl Fn(&Target) -> bool, test: impl Fn(&Target)) {
    let is_selected = |target: &Target| target.cudnn && target.is_full_precision();
    on_paths_where(|target| is_selected(target) && is_applicable(target), test);
}

/// Runs `test` once on each device, in f32 without TF32.
pub fn on_each_device(test: impl Fn(&Target)) {
    on_devices_where(|_| true, test);
}

#[test]
#[should_panic = "no device in SMOLDER_TEST_DEVICES can run this test"]
fn test_without_an_applicable_device_does_not_pass() {
    on_paths_where(|target| target.is_cpu() && target.tf32, |_| ());
}

/// Seeds, options and memory counts belong to the process, so tests take turns.
pub fn alone(test: impl FnOnce()) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    test();
}

pub fn values(tensor: impl Into<Raw>) -> Vec<f32> {
    let data = tensor.into().dense(DType::F32).read().wait().unwrap();
    data.try_into_vec().unwrap()
}

pub fn scalar(tensor: Tensor<1>) -> f32 {
    values(tensor)[0]
}

/// ‖got − want‖ is at most `tolerance` × ‖want‖. A NaN fails.
#[track_caller]
pub fn assert_close(got: &[f32], want: &[f32], tolerance: f64, what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|v| f64::from(v).powi(2)).sum::<f64>().sqrt()
    };
    let error = norm(&mut got.iter().zip(want).map(|(got, want)| got - want));
    let scale = norm(&mut want.iter().copied());
    assert!(
        error <= tolerance * scale,
        "{what}: off by {error:.3e} in {scale:.3e}"
    );
}

/// No element is further than `tolerance` from its reference. A NaN fails.
#[track_caller]
pub fn assert_within(got: &[f32], want: &[f32], tolerance: f32, what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    let errors = got.iter().zip(want).map(|(got, want)| (got - want).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap();
    println!("{what}: largest difference {worst:.1e}");
    assert!(worst <= tolerance, "{what}: off by {worst:.3e}");
}

pub fn floats(json: &serde_json::Value) -> Vec<f32> {
    serde_json::from_value(json.clone()).unwrap()
}
