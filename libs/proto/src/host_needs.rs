//! What a cluster needs of the hosts that run its computes.
//!
//! An agent answers `POST /v1/needs`, whose body is [`Needs`], with a list of [`Unmet`].

use std::collections::BTreeSet;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::agent_api::Name;

/// The most needs in one request, since an agent runs a program for each.
pub const NEEDS_MAX: usize = 1000;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Needs {
    #[schema(max_items = 1000)]
    pub needs: BTreeSet<Need>,
}

#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, Display,
)]
#[display("the {kind} \"{name}\"")]
#[serde(deny_unknown_fields)]
pub struct Need {
    pub kind: NeedKind,
    /// The name as Postgres has it, such as `en_US.UTF-8`, `sv-SE` or `$libdir/postgis-3`
    pub name: String,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, Display,
)]
#[serde(rename_all = "snake_case")]
pub enum NeedKind {
    #[display("locale")]
    LibcLocale,
    #[display("ICU locale")]
    IcuLocale,
    #[display("library")]
    Library,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Unmet {
    pub need: Need,
    /// Why the host cannot use it, if that is not simply its absence
    pub cause: Option<String>,
}

/// One agent's answer.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HostCheck {
    pub agent: Name,
    pub unmet: Vec<Unmet>,
    /// Why the host could not be checked
    pub error: Option<String>,
}
