//! Files, processes and Postgres's programs on the local host. The README has the list.

pub mod descriptors;
mod extensions;
pub mod files;
mod lock;
mod needs;
mod postgres;
pub mod process;
mod random;
mod space;
mod staging;

pub use extensions::ExtensionPaths;
pub use lock::DirLock;
pub use needs::unmet_needs;
pub use postgres::{PgInstall, PgSettings};
pub use random::{random_hex, random_number};
pub use space::{DiskUsage, SpaceSettings};
pub use staging::StagingDir;
