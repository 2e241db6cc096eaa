//! What is kept on disk to make the next start faster.

use std::path::PathBuf;

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig, cache::CacheConfig};
use etcetera::BaseStrategy;

pub(crate) fn folder() -> Option<PathBuf> {
    Some(
        etcetera::choose_base_strategy()
            .ok()?
            .cache_dir()
            .join("smolder"),
    )
}

/// Keeps compiled kernels in the user's cache folder, where later runs of this build find them.
///
/// This sets CubeCL's configuration for the whole process, so it does nothing once a GPU has been
/// opened or that configuration has been set.
pub fn cache_kernels() {
    let Some(folder) = folder() else { return };
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    config.compilation.cache = true;
    let name = concat!("kernels-", env!("CARGO_PKG_VERSION"));
    config.environment.path = CacheConfig::Directory(folder.join(name));
    CubeClRuntimeConfig::try_set(config);
}
