//! A typed HTTP client for each of Flint's services. `flint_proto` describes their routes.
//!
//! A method returns a [`Call`], which is sent when it is awaited. The token never goes to a proxy
//! or after a redirect.

mod agent;
mod call;
mod controllers;
mod gate;
mod pageserver;
mod registration;
mod retry;
mod router;
mod safekeeper;

pub use agent::Agent;
pub use call::{Call, Chunks, Client, ClientError, Server, TRANSFER_TIMEOUT};
pub use controllers::{CONTROLLERS_HEADER, NO_LEADER_HEADER, TAKEOVER_WAIT, parse_origin};
pub use gate::{Gate, await_gate, install_gate};
pub use pageserver::Pageserver;
pub use registration::{ControllerAccess, RegistrationSettings};
pub use retry::{Failures, ask_any, first_answer};
pub use router::{Controller, Router};
pub use safekeeper::Safekeeper;
