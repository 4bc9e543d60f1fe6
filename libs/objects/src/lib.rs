//! The object store, and the version stamp that every stored value begins with.

mod objects;
pub mod stamp;

pub use objects::{ObjectSettings, Objects};
