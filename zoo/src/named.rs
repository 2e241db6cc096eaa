//! A list of modules whose keys are given, where PyTorch's are not just their positions.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;

#[derive(Clone, Debug)]
pub(crate) struct Named<M>(pub Vec<(String, M)>);

const CONTAINER: &str = "Named";

impl<M> Named<M> {
    pub fn modules(&self) -> impl Iterator<Item = &M> {
        self.0.iter().map(|(_, module)| module)
    }

    fn each(self, mut change: impl FnMut(&str, M) -> M) -> Self {
        let changed = self.0.into_iter().map(|(name, module)| {
            let module = change(&name, module);
            (name, module)
        });
        Self(changed.collect())
    }
}

impl<M: Module> Module for Named<M> {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.modules()
            .fold(devices, |devices, module| module.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        self.each(|_, module| module.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.each(|_, module| module.to_device(device))
    }

    fn train(self) -> Self {
        self.each(|_, module| module.train())
    }

    fn valid(&self) -> Self {
        self.clone().each(|_, module| module.valid())
    }

    fn materialize(self) -> Self {
        self.each(|_, module| module.materialize())
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        for (name, module) in &self.0 {
            visitor.enter_module(name, CONTAINER);
            module.visit(visitor);
            visitor.exit_module(name, CONTAINER);
        }
    }

    fn map<F: ModuleMapper>(self, mapper: &mut F) -> Self {
        self.each(|name, module| {
            mapper.enter_module(name, CONTAINER);
            let module = module.map(mapper);
            mapper.exit_module(name, CONTAINER);
            module
        })
    }
}

impl<M: ModuleDisplay> ModuleDisplayDefault for Named<M> {
    fn content(&self, content: Content) -> Option<Content> {
        let content = self
            .0
            .iter()
            .fold(content, |content, (name, module)| content.add(name, module));
        content.set_top_level_type(CONTAINER).optional()
    }
}

impl<M: ModuleDisplay> ModuleDisplay for Named<M> {}
