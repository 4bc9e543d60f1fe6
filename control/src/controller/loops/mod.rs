//! The controller's background work. Loops compare [`Store::active`](crate::store::Store::active)
//! with what the services report, and read the database only where the two differ.

pub mod discovery;
pub mod failover;
pub mod first_tenant;
pub mod reconcile;
pub mod replicas;
pub mod retention;
pub mod stock_readers;
