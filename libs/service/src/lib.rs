//! What every Flint service is built on. The README lists the parts.

pub mod accept;
pub mod certificate;
mod error;
mod error_log;
mod followed;
pub mod http;
pub mod metrics;
pub mod names;
pub mod rotation;
mod runtime;
mod settings;
pub mod tar;
pub mod term;
pub mod tls;
mod token;

pub use error::{ApiError, ApiResult};
pub use error_log::RepeatedErrorLog;
pub use followed::Followed;
pub use http::bind;
pub use runtime::{Shutdown, init_logging, main, prepare, run, shutdown_signal};
pub use settings::parse_duration;
pub use token::{BadToken, Token};
