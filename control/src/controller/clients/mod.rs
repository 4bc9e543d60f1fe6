//! The other services and programs, as the controller calls them. Nothing here uses the database.

mod agents;
pub mod first_state;
mod initdb;
mod storage;

pub use self::agents::{AgentTokens, Agents};
pub use self::initdb::Initdb;
pub use self::storage::Storage;
