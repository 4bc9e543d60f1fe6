//! The controller's background work. Loops compare [`Store::active`](crate::store::Store::active)
//! with what the services report. Only a round of retention reads all of a tenant's branches.

pub mod attachments;
pub mod deleted_tenants;
pub mod discovery;
pub mod events;
pub mod expiry;
pub mod failover;
pub mod first_tenant;
pub mod following;
pub mod nodes;
pub mod placement;
pub mod reconcile;
pub mod replicas;
pub mod retention;
pub mod routes;
pub mod scaling;
pub mod secrets;
pub mod stock_readers;
pub mod suspension;
pub mod usage;
