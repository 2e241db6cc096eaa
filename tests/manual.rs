//! The Rust blocks of the manual, as doctests. They run in this folder, which has a `book.txt`.

#![cfg(doctest)]

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/extending.md")]
mod extending {}

#[doc = include_str!("../docs/library.md")]
mod library {}

#[doc = include_str!("../docs/memory.md")]
mod memory {}

#[doc = include_str!("../docs/models.md")]
mod models {}

#[doc = include_str!("../docs/ranks.md")]
mod ranks {}

#[doc = include_str!("../docs/scans.md")]
mod scans {}
