//! The library crates through their public interfaces, on each device that
//! `SMOLDER_TEST_DEVICES` lists. Without it they run on the CPU, and on wgpu if there is an adapter.
//! A test that needs a particular device is ignored unless the variable lists it at build time.

mod layers;
mod support;
mod training;
mod zoo;

#[global_allocator]
static ALLOCATOR: smolder_layers::memory::CountingAllocator =
    smolder_layers::memory::CountingAllocator;
