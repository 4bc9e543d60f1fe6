//! What the controller and the `flint` command share.

pub mod api;
pub mod backups;
pub mod data_dir;
pub mod export_label;
pub mod point;
pub mod portable;
pub mod ports;
mod time_zone;
pub mod versioned_json;
