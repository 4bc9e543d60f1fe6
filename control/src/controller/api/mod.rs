//! The management API: its routes, who may call each, and how rows are shown.

mod admin;
mod branches;
mod endpoints;
mod extract;
mod router;
mod scope;
mod service;
mod state;
mod tenants;
mod views;

pub use self::router::router;
pub use self::state::Api;
