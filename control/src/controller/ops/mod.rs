//! What the API does. Operations take the locks that they need, and return rows.

pub mod base_backup;
pub mod branches;
pub mod controllers;
pub mod credentials;
pub mod deletion;
pub mod drain;
pub mod endpoints;
pub mod export;
pub mod following;
pub mod logins;
pub mod nodes;
pub mod placement;
mod points;
pub mod promotion;
mod quotas;
pub mod replicas;
pub mod restores;
pub mod suspension;
pub mod tenant_deletion;
pub mod tenants;
pub mod upgrade;
