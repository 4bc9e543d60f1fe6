//! The other services and programs, as the controller calls them. Nothing here uses the database.

mod agents;
mod controllers;
pub mod first_state;
mod initdb;
pub mod push;
mod routers;
pub mod source;
mod storage;

pub use self::agents::{AgentTokens, Agents};
pub use self::controllers::{Controllers, JOIN_PATH, join_token};
pub use self::initdb::Initdb;
pub use self::routers::Routers;
pub use self::storage::{HALTED, Storage};
