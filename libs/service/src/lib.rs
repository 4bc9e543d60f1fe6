//! What every Flint service shares. The README has the list.

mod annex;
mod client;
pub mod descriptors;
mod error;
pub mod files;
pub mod http;
mod lock;
pub mod metrics;
mod objects;
mod postgres;
pub mod process;
mod runtime;
mod settings;
mod space;
pub mod stamp;
pub mod tar;
pub mod tls;
mod token;
mod trouble;

pub use annex::Annex;
pub use client::{Call, Client, ClientError, first_answer};
pub use error::ApiError;
pub use http::bind;
pub use lock::DirLock;
pub use objects::{ObjectSettings, Objects};
pub use postgres::{PgInstall, PgSettings};
pub use runtime::{Shutdown, main, prepare, run, shutdown_signal};
pub use space::{DiskUsage, Space, SpaceSettings};
pub use token::{Grant, Token, random_hex, random_number};
pub use trouble::Trouble;
