//! What the controller and the `flint` command share.

pub mod api;
pub mod backup_manifest;
pub mod backups;
pub mod branch_name;
pub mod branch_pattern;
pub mod data_dir;
pub mod duration;
pub mod events;
pub mod export_label;
pub mod limits;
pub mod logins;
pub mod point;
pub mod portable;
pub mod ports;
pub mod restores;
pub mod size;
mod time_zone;
pub mod upstream;
pub mod usage;
pub mod versioned_json;
