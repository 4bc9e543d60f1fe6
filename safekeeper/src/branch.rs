//! The rules that every member applies to the log's commands. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use derive_more::Display;
use flint_pg::{Lsn, WalScanner};
use flint_proto::{BranchId, TenantId};
use flint_service::ApiError;
use serde::{Deserialize, Serialize};

use crate::checksums::{Checksums, chunk_start};

/// What a branch was created from. Two requests with equal origins are the same request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalOrigin {
    pub tenant: TenantId,
    pub system_id: u64,
    /// The segment boundary at which the branch's WAL begins.
    pub first: Lsn,
    /// The segment boundary at which the prefix, the WAL that the branch is created with, begins.
    /// Any WAL before it is in the object store.
    pub prefix: Lsn,
    pub epoch: u64,
    pub last_record: Lsn,
    /// Where the prefix ends and the first primary writes.
    pub start: Lsn,
    pub prefix_checksum: u32,
}

impl WalOrigin {
    pub fn scanner(&self) -> WalScanner {
        WalScanner::new(self.start, Some(self.last_record), Some(self.system_id))
    }
}

/// A command prints without its WAL, which holds users' data.
#[derive(Clone, derive_more::Debug, Display, Serialize, Deserialize)]
#[debug("{self}")]
#[display("branch {branch}: {action}")]
pub struct Command {
    pub branch: BranchId,
    pub action: Action,
}

#[derive(Clone, Display, Serialize, Deserialize)]
pub enum Action {
    /// Stores one piece of the prefix. The branch exists once it has them all.
    #[display("create {start}+{}", wal.len())]
    Create { origin: WalOrigin, start: Lsn, wal: Bytes },
    /// Fences the current primary, and cuts the branch back to its last whole record.
    #[display("end epoch {after}")]
    NewEpoch {
        after: u64,
        /// A random number, which tells a repeated request from another primary's.
        claim: u64,
    },
    /// The object store has the WAL before this, so the members can drop theirs. They drop only
    /// whole segments, unless this is all that the branch has accepted.
    #[display("trim to {first}")]
    Trim { first: Lsn },
    /// This action changes nothing. Its outcome reflects every append that was proposed before it.
    #[display("greet in epoch {epoch}")]
    Greet { tenant: TenantId, epoch: u64 },
    #[display("append {start}+{} in epoch {epoch}", wal.len())]
    Append { epoch: u64, start: Lsn, wal: Bytes },
    /// Forgets the branch, whether or not it exists, and refuses its id from now on.
    #[display("delete")]
    Delete,
    /// Stops serving the branch, so that another group can continue it.
    #[display("release for move {serial}")]
    Release { serial: u64 },
    /// Takes up a branch that another group has released. Appends then bring its partial record.
    #[display("adopt in move {}", _0.serial)]
    Adopt(Box<Handover>),
    /// Drops the WAL of a branch that has been released.
    #[display("forget after move {serial}")]
    Forget { serial: u64 },
}

/// The state of a branch when it was released. The object store has all its WAL.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    pub branch: BranchId,
    pub serial: u64,
    origin: WalOrigin,
    claim: Option<u64>,
    pub position: WalPosition,
}

/// The last move of a branch in which this group had a part. Serials rise with each move.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub serial: u64,
    pub stage: Stage,
}

/// `accepted` is where the branch's partial record ended when it was released.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Serving,
    Arriving {
        accepted: Lsn,
    },
    Released,
    /// The branch is as if it had been trimmed to its end, and stays so until it comes back.
    Forgotten {
        accepted: Lsn,
    },
}

impl Command {
    pub fn wal(&self) -> &[u8] {
        match &self.action {
            Action::Create { wal, .. } | Action::Append { wal, .. } => wal,
            _ => &[],
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalPosition {
    pub epoch: u64,
    /// The bytes before this never change. Invariant: `end <= accepted`.
    pub end: Lsn,
    /// The bytes from `end` to here are part of a record, which a new epoch would cut off.
    pub accepted: Lsn,
    /// The start of the record that ends at `end`.
    pub last_record: Lsn,
}

/// Why a command changed nothing. A deletion, which leaves no branch, also says `NoBranch`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Rejection {
    #[error("branch {0} does not exist")]
    NoBranch(BranchId),
    #[error("branch {0} has been, or is being, created with other values")]
    OtherOrigin(BranchId),
    #[error("the branch does not belong to tenant {0}")]
    OtherTenant(TenantId),
    #[error("epoch {offered} is fenced: the branch is in epoch {current}")]
    Fenced { offered: u64, current: u64 },
    #[error("epoch {offered} was never begun: the branch is in epoch {current}")]
    UnknownEpoch { offered: u64, current: u64 },
    #[error("the branch is in epoch {current}, not {after}: another primary has started")]
    OtherEpoch { after: u64, current: u64 },
    #[error("the append starts at {offered}, and the branch continues at {expected}")]
    WrongStart { offered: Lsn, expected: Lsn },
    #[error("{0}")]
    InvalidWal(String),
    #[error("branch {0} does not exist in this group, or is being moved")]
    Elsewhere(BranchId),
    #[error("move {offered} is out of turn: the branch's last move in this group is {last}")]
    OtherMove { offered: u64, last: u64 },
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> ApiError {
        match rejection {
            Rejection::NoBranch(_) => ApiError::not_found(rejection),
            Rejection::Elsewhere(_) => ApiError::unavailable(rejection),
            _ => ApiError::conflict(rejection),
        }
    }
}

pub type Outcome = Result<WalPosition, Rejection>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub origin: WalOrigin,
    /// How far the prefix has arrived. Invariant: `origin.prefix <= filled <= origin.start`.
    filled: Lsn,
    epoch: u64,
    /// The claim of the command that began the epoch.
    claim: Option<u64>,
    scanner: WalScanner,
    sums: Checksums,
    pub last_move: Move,
}

impl Branch {
    fn new(origin: WalOrigin) -> Branch {
        let (filled, epoch, scanner) = (origin.prefix, origin.epoch, origin.scanner());
        let (sums, last_move) = (Checksums::new(filled), Move::default());
        Branch { origin, filled, epoch, claim: None, scanner, sums, last_move }
    }

    /// The branch as it was handed over, with no WAL and without its partial record.
    fn trimmed(
        &Handover { serial, origin, claim, position, .. }: &Handover,
        stage: Stage,
    ) -> Branch {
        let WalPosition { epoch, end, last_record, .. } = position;
        let scanner = WalScanner::new(end, Some(last_record), Some(origin.system_id));
        let (sums, last_move) = (Checksums::new(end), Move { serial, stage });
        Branch { origin, filled: origin.start, epoch, claim, scanner, sums, last_move }
    }

    /// Fails unless the branch has been released in this move, and has not come back.
    pub fn handover(&self, branch: BranchId, serial: u64) -> Result<Handover, Rejection> {
        let position = match self.last_move.stage {
            _ if serial != self.last_move.serial => return Err(self.out_of_turn(serial)),
            Stage::Released => self.position(),
            Stage::Forgotten { accepted } => WalPosition { accepted, ..self.position() },
            Stage::Serving | Stage::Arriving { .. } => return Err(self.out_of_turn(serial)),
        };
        Ok(Handover { branch, serial, origin: self.origin, claim: self.claim, position })
    }

    fn out_of_turn(&self, offered: u64) -> Rejection {
        Rejection::OtherMove { offered, last: self.last_move.serial }
    }

    fn finish_arrival(&mut self) {
        if let Stage::Arriving { accepted } = self.last_move.stage
            && self.scanner.position() >= accepted
        {
            self.last_move.stage = Stage::Serving;
        }
    }

    pub fn exists(&self) -> bool {
        self.filled == self.origin.start
    }

    /// Until the branch exists another creation can take its place, so nothing is final.
    pub fn position(&self) -> WalPosition {
        let (end, accepted) = match self.exists() {
            true => (self.scanner.end(), self.scanner.position()),
            false => (self.origin.prefix, self.filled),
        };
        let last_record = self.scanner.last_record().expect("the origin has one");
        WalPosition { epoch: self.epoch, end, accepted, last_record }
    }

    pub fn sums(&self) -> &Checksums {
        &self.sums
    }

    /// Whether the members need none of the branch's segment files.
    pub fn keeps_no_wal(&self) -> bool {
        self.exists() && self.sums.first() == self.position().accepted
    }

    /// The WAL that a member with the `old` state may lack, from a chunk's start. That goes back
    /// to the old end, not to what was accepted: a new epoch rewrites the rest.
    pub fn since(&self, old: Option<&Branch>) -> Range<Lsn> {
        let had = old.map_or(Lsn::ZERO, |old| chunk_start(old.position().end));
        had.max(self.sums.first())..self.position().accepted
    }

    fn check_epoch(&self, offered: u64) -> Result<(), Rejection> {
        match self.epoch {
            current if offered == 0 || offered > current => {
                Err(Rejection::UnknownEpoch { offered, current })
            }
            current if offered < current => Err(Rejection::Fenced { offered, current }),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branches {
    live: BTreeMap<BranchId, Branch>,
    /// These ids tell a member that gets a snapshot which of its folders to remove.
    deleted: BTreeSet<BranchId>,
}

/// The effect of a command that was accepted.
pub struct Accepted<'a> {
    pub branch: &'a Branch,
    /// Where the command's WAL must be stored, if it is new.
    pub store_at: Option<Lsn>,
}

impl Branches {
    /// Lists the branches, including those that are still being created.
    pub fn iter(&self) -> impl Iterator<Item = (BranchId, &Branch)> {
        self.live.iter().map(|(id, branch)| (*id, branch))
    }

    pub fn deleted(&self) -> &BTreeSet<BranchId> {
        &self.deleted
    }

    pub fn existing(&self, id: BranchId) -> Option<&Branch> {
        self.live.get(&id).filter(|branch| branch.exists())
    }

    /// The result depends only on the state and the command, so all members agree on it.
    pub fn apply(&mut self, command: &Command) -> Result<Accepted<'_>, Rejection> {
        let id = command.branch;
        let stage = self.live.get(&id).map_or(Stage::Serving, |branch| branch.last_move.stage);
        match &command.action {
            _ if self.deleted.contains(&id) => Err(Rejection::NoBranch(id)),
            Action::Delete => {
                self.live.remove(&id);
                self.deleted.insert(id);
                Err(Rejection::NoBranch(id))
            }
            &Action::Release { serial } => {
                let branch = self.existing_mut(id)?;
                if stage == Stage::Serving && serial > branch.last_move.serial {
                    branch.last_move = Move { serial, stage: Stage::Released };
                }
                branch.handover(id, serial)?;
                Ok(Accepted { branch, store_at: None })
            }
            Action::Adopt(handover) => self.adopt(id, handover),
            &Action::Forget { serial } => {
                let branch = self.existing_mut(id)?;
                if serial >= branch.last_move.serial {
                    let handover = branch.handover(id, serial)?;
                    let accepted = handover.position.accepted;
                    *branch = Branch::trimmed(&handover, Stage::Forgotten { accepted });
                }
                Ok(Accepted { branch, store_at: None })
            }
            action
                if !matches!(
                    (stage, action),
                    (Stage::Serving, _) | (Stage::Arriving { .. }, Action::Append { .. })
                ) =>
            {
                Err(Rejection::Elsewhere(id))
            }
            Action::Create { origin, start, wal } => self.create(id, *origin, *start, wal),
            &Action::NewEpoch { after, claim } => {
                let branch = self.existing_mut(id)?;
                if branch.claim != Some(claim) {
                    if after != branch.epoch {
                        return Err(Rejection::OtherEpoch { after, current: branch.epoch });
                    }
                    (branch.epoch, branch.claim) = (after + 1, Some(claim));
                    branch.scanner.rewind();
                    branch.sums.rewind();
                }
                Ok(Accepted { branch, store_at: None })
            }
            Action::Trim { first } => {
                let branch = self.existing_mut(id)?;
                let WalPosition { end, accepted, .. } = branch.position();
                if (end, accepted) == (*first, *first) {
                    branch.sums = Checksums::new(end);
                } else {
                    branch.sums.trim(end.min(*first).segment_start());
                }
                Ok(Accepted { branch, store_at: None })
            }
            Action::Greet { tenant, epoch } => {
                let branch = self.existing_mut(id)?;
                if branch.origin.tenant != *tenant {
                    return Err(Rejection::OtherTenant(*tenant));
                }
                branch.check_epoch(*epoch)?;
                Ok(Accepted { branch, store_at: None })
            }
            Action::Append { epoch, start, wal } => {
                let branch = self.existing_mut(id)?;
                branch.check_epoch(*epoch)?;
                let expected = branch.scanner.position();
                if *start != expected {
                    return Err(Rejection::WrongStart { offered: *start, expected });
                }
                let fed = branch.scanner.feed(wal);
                fed.map_err(|error| Rejection::InvalidWal(error.to_string()))?;
                let (whole, rest) =
                    wal.split_at(branch.scanner.end().saturating_sub(*start) as usize);
                if !whole.is_empty() {
                    branch.sums.add(whole);
                    branch.sums.settle();
                }
                branch.sums.add(rest);
                branch.finish_arrival();
                Ok(Accepted { branch, store_at: Some(*start) })
            }
        }
    }

    fn existing_mut(&mut self, id: BranchId) -> Result<&mut Branch, Rejection> {
        self.live.get_mut(&id).filter(|branch| branch.exists()).ok_or(Rejection::NoBranch(id))
    }

    fn adopt(&mut self, id: BranchId, handover: &Handover) -> Result<Accepted<'_>, Rejection> {
        let &Handover { serial, position, .. } = handover;
        let progress = |at: WalPosition| (at.epoch, at.end);
        let is_here = |it: Move| matches!(it.stage, Stage::Serving | Stage::Arriving { .. });
        match self.existing_mut(id) {
            Ok(old) if old.last_move.serial == serial && is_here(old.last_move) => {}
            Ok(old) if old.last_move.serial >= serial => return Err(old.out_of_turn(serial)),
            // The group has lost its disks since it adopted the branch, and has restored it.
            Ok(old) if is_here(old.last_move) && old.epoch > position.epoch => {
                old.last_move.serial = serial;
            }
            Ok(old) if is_here(old.last_move) || progress(old.position()) > progress(position) => {
                return Err(Rejection::OtherOrigin(id));
            }
            _ => {
                let mut new =
                    Branch::trimmed(handover, Stage::Arriving { accepted: position.accepted });
                new.finish_arrival();
                self.live.insert(id, new);
            }
        }
        Ok(Accepted { branch: &self.live[&id], store_at: None })
    }

    fn create(
        &mut self,
        id: BranchId,
        origin: WalOrigin,
        start: Lsn,
        wal: &[u8],
    ) -> Result<Accepted<'_>, Rejection> {
        let vacant = self.live.get(&id).is_none_or(|old| !old.exists() && old.origin != origin);
        if vacant && start == origin.prefix {
            self.live.insert(id, Branch::new(origin));
        }
        let branch =
            self.live.get_mut(&id).filter(|old| old.origin == origin && start <= old.filled);
        let branch = branch.ok_or(Rejection::OtherOrigin(id))?;
        let end = start + wal.len() as u64;
        assert!(end <= origin.start, "a piece lies within its prefix");
        let store_at = (end > branch.filled).then_some(start);
        if end > branch.filled {
            branch.sums.add(&wal[(branch.filled - start) as usize..]);
            branch.sums.settle();
            branch.filled = end;
        }
        Ok(Accepted { branch, store_at })
    }
}
