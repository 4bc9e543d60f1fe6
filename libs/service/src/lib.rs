//! What every Flint service is built on. The README lists the parts.

pub mod accept;
mod error;
mod error_log;
pub mod http;
pub mod metrics;
mod runtime;
mod settings;
pub mod tar;
pub mod tls;
mod token;

pub use error::{ApiError, ApiResult};
pub use error_log::RepeatedErrorLog;
pub use http::bind;
pub use runtime::{Shutdown, main, prepare, run, shutdown_signal};
pub use settings::parse_duration;
pub use token::{BadToken, Token};
