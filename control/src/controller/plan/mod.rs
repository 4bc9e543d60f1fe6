//! The controller's decisions, as functions of rows, reports and a time that is passed in. No I/O.

pub mod copies;
pub mod endpoint;
pub mod events;
pub mod failover;
pub mod lines;
pub mod nodes;
pub mod placement;
pub mod retention;
pub mod routes;
pub mod scaling;
#[cfg(test)]
mod simulation;
pub mod suspension;
#[cfg(test)]
mod tests;
pub mod upgrade;
pub mod usage;
