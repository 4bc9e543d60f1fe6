//! The names of relations, forks and blocks.

use derive_more::{Debug, Display};
use serde::{Deserialize, Serialize};

use crate::sys;
use crate::xid::number_type;

pub type BlockNumber = u32;

number_type! {
    /// An object id, or a relfilenumber.
    #[derive(PartialOrd, Ord)]
    Oid(u32)
}

impl Oid {
    pub const INVALID: Oid = Oid(0);
    pub const DEFAULT_TABLESPACE: Oid = Oid(sys::DEFAULTTABLESPACE_OID);
    pub const GLOBAL_TABLESPACE: Oid = Oid(sys::GLOBALTABLESPACE_OID);
}

/// A relation's storage. Shared catalogs have database 0.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[display("{tablespace}/{database}/{relation}")]
#[debug("{self}")]
pub struct RelFileLocator {
    pub tablespace: Oid,
    pub database: Oid,
    pub relation: Oid,
}

impl RelFileLocator {
    pub const fn new(tablespace: u32, database: u32, relation: u32) -> RelFileLocator {
        let (tablespace, database, relation) = (Oid(tablespace), Oid(database), Oid(relation));
        RelFileLocator { tablespace, database, relation }
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[display("{}", self.name())]
#[repr(u8)]
pub enum Fork {
    Main = sys::MAIN_FORKNUM as u8,
    Fsm = sys::FSM_FORKNUM as u8,
    Vm = sys::VISIBILITYMAP_FORKNUM as u8,
    Init = sys::INIT_FORKNUM as u8,
}

impl Fork {
    /// Every fork, in the order of the forks' numbers.
    pub const ALL: [Fork; 4] = [Fork::Main, Fork::Fsm, Fork::Vm, Fork::Init];

    pub const fn number(self) -> u8 {
        self as u8
    }

    pub fn from_number(number: u8) -> Option<Fork> {
        Fork::ALL.get(usize::from(number)).copied()
    }

    /// The fork's name, as it appears after the underscore in file names.
    pub const fn name(self) -> &'static str {
        ["main", "fsm", "vm", "init"][self as usize]
    }

    pub fn from_name(name: &str) -> Option<Fork> {
        Fork::ALL.into_iter().find(|fork| fork.name() == name)
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[display("rel {rel} fork {fork} blk {block}")]
pub struct BlockTag {
    pub rel: RelFileLocator,
    pub fork: Fork,
    pub block: BlockNumber,
}
