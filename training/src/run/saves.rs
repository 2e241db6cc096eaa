//! Writes a run's weights files.

use std::io;
use std::ops::Deref;
use std::path::Path;

use burn::module::Module;
use burn::tensor::DType;
use burn_store::{ModuleSnapshot, burn_pack};
use serde::Serialize;
use smolder_layers::checksummed::{self, TensorSource};

use super::RunFolder;
use crate::Error;

/// A parameter that is copied out of its module only while it is written.
struct Snapshot(burn_pack::Tensor);

impl TensorSource for Snapshot {
    fn describe(&self) -> (DType, Vec<usize>) {
        (self.0.dtype, self.0.shape.to_vec())
    }

    fn read_bytes(&self) -> io::Result<impl Deref<Target = [u8]>> {
        self.0.to_bytes().map_err(io::Error::other)
    }
}

impl RunFolder {
    /// Sets the metadata that each later weights file stores. For a model of the zoo, pass a
    /// `smolder_zoo::Metadata`. A resumed run must set it again.
    pub fn set_weights_metadata(&mut self, metadata: &impl Serialize) -> Result<(), Error> {
        self.weights_metadata = serde_json::to_value(metadata).map_err(|cause| Error::File {
            path: self.path.join(Self::LATEST),
            cause: cause.into(),
        })?;
        Ok(())
    }

    /// Writes the weights of `model` to `file`, with their metadata and a checksum.
    pub(super) fn write_weights(&self, model: &impl Module, file: &Path) -> io::Result<()> {
        let skip_enum_variants = true;
        let tensors = (model.collect(None, None, skip_enum_variants).into_iter())
            .map(|tensor| (tensor.name.clone(), Snapshot(tensor)));
        checksummed::write(file, &tensors.collect(), &self.weights_metadata)
    }
}
