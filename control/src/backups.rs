//! Where the controller's database is in the object store.

/// Its objects are numbered, and the highest counts.
pub const FOLDER: &str = "v1/controller";
