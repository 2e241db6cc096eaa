//! Sets a `cfg` for each kind of device that `SMOLDER_TEST_DEVICES` lists, so that a test whose
//! device is not listed can be marked `#[ignore]`.

// MPI's bindings ask for a feature of `clang-sys`, which CubeCL's build uses too. Unless something
// always asks for it, turning `mpi` on rebuilds Burn.
use clang_sys as _;

fn main() {
    println!("cargo::rerun-if-env-changed=SMOLDER_TEST_DEVICES");
    let list = std::env::var("SMOLDER_TEST_DEVICES").unwrap_or("cpu".into());
    let list = list.to_lowercase();
    let is_listed = |prefix| list.split(',').any(|name| name.starts_with(prefix));
    for (cfg, is_set) in [
        ("test_cpu", is_listed("cpu")),
        ("test_cuda", is_listed("cuda")),
        ("test_wgpu", is_listed("wgpu")),
        ("test_gpu", is_listed("cuda") || is_listed("wgpu")),
    ] {
        println!("cargo::rustc-check-cfg=cfg({cfg})");
        if is_set {
            println!("cargo::rustc-cfg={cfg}");
        }
    }
}
