use std::fs;

use bytes::{BufMut, Bytes};
use flint_pg::Lsn;
use flint_proto::{BranchId, TenantId};
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::branch::{Action, Rejection, WalOrigin, WalPosition};
use crate::snapshot::FORMAT;
use crate::testing::repeatable;

pub const BRANCH: BranchId = BranchId::from_bytes([1; 16]);
pub const FIRST: Lsn = Lsn::of_segment(1);
pub const ORIGIN: WalOrigin = WalOrigin {
    tenant: TenantId::from_bytes([2; 16]),
    system_id: 3,
    first: FIRST,
    prefix: FIRST,
    epoch: 0,
    last_record: Lsn::new(40),
    start: FIRST,
    prefix_checksum: 0,
};

pub fn command(action: Action) -> Command {
    Command { branch: BRANCH, action }
}

fn new_epoch(after: u64) -> Command {
    command(Action::NewEpoch { after, claim: after })
}

pub fn create() -> Command {
    command(Action::Create { origin: ORIGIN, start: FIRST, wal: Bytes::new() })
}

fn append(epoch: u64, offset: usize, wal: &[u8]) -> Command {
    command(Action::Append { epoch, start: FIRST + offset as u64, wal: wal.to_vec().into() })
}

/// A primary's WAL from `FIRST`, and the start and end of each record in it.
#[derive(Default)]
pub struct Primary {
    pub wal: Vec<u8>,
    pub records: Vec<(Lsn, usize)>,
}

impl Primary {
    pub fn write(&mut self, length: usize, fill: u8) {
        let previous = self.records.last().map_or(ORIGIN.last_record, |record| record.0);
        let (mut record, body) = (Vec::new(), vec![fill; length]);
        record.put_u64_le(24 + length as u64);
        record.put_u64_le(previous.get());
        record.put_slice(&[0, 21, 0, 0]);
        record.put_u32_le(crc32c::crc32c_append(crc32c::crc32c(&body), &record));
        record.put_slice(&body);

        let start = (FIRST + self.wal.len() as u64).next_record_start();
        let mut rest = &record[..];
        while !rest.is_empty() {
            if self.wal.len().is_multiple_of(8192) {
                self.page_header(if rest.len() < record.len() { rest.len() } else { 0 });
            }
            let (here, later) = rest.split_at(rest.len().min(8192 - self.wal.len() % 8192));
            self.wal.put_slice(here);
            rest = later;
        }
        self.wal.resize(self.wal.len().next_multiple_of(8), 0);
        self.records.push((start, self.wal.len()));
    }

    fn page_header(&mut self, continued: usize) {
        let (page, long) = (FIRST + self.wal.len() as u64, self.wal.is_empty());
        self.wal.put_u16_le(0xD118);
        self.wal.put_u16_le(u16::from(continued > 0) | u16::from(long) << 1);
        self.wal.put_u32_le(1);
        self.wal.put_u64_le(page.get());
        self.wal.put_u64_le(continued as u64);
        if long {
            self.wal.put_u64_le(ORIGIN.system_id);
            self.wal.put_u32_le(16 << 20);
            self.wal.put_u32_le(8192);
        }
    }

    fn whole(&self, sent: usize) -> usize {
        self.records.iter().map(|record| record.1).rfind(|&end| end <= sent).unwrap_or(0)
    }
}

fn entry(index: usize, command: &Command) -> crate::raft::Entry {
    let log_id = openraft::testing::log_id::<Types>(1, 1, index as u64);
    crate::raft::Entry { log_id, payload: EntryPayload::Normal(command.clone()) }
}

/// A state machine without Raft around it.
struct Node {
    dir: TempDir,
    machine: StateMachine,
}

impl Node {
    fn new() -> Node {
        let dir = TempDir::new().unwrap();
        let machine = StateMachine::open(dir.path(), LogReader::default(), usize::MAX).unwrap();
        Node { machine, dir }
    }

    fn applied(&self) -> usize {
        self.machine.state.meta.last_log_id.map_or(0, |last| last.index as usize + 1)
    }

    /// Applies the commands of `log` that are new to this node, and returns the last outcome.
    fn apply(&mut self, log: &[Command]) -> Option<Outcome> {
        let mut outcome = None;
        for (index, command) in log.iter().enumerate().skip(self.applied()) {
            let entry = entry(index, command);
            self.machine.segments.deferred.log.insert(&entry);
            outcome = Some(self.machine.execute(index as u64, command).unwrap());
            self.machine.state.meta.last_log_id = Some(entry.log_id);
        }
        outcome
    }

    fn stored(&self) -> Stored {
        Stored(self.machine.state.clone(), self.machine.segments.deferred.all())
    }

    /// Loses what no snapshot made durable, and the log entries that may have been purged.
    fn lose_power(&mut self, log: &[Command]) {
        let kept = LogReader::default();
        let first = self.machine.snapshots.first_entry_needed().unwrap_or(u64::MAX);
        for (index, command) in log.iter().enumerate().skip(first as usize) {
            kept.insert(&entry(index, command));
        }
        let snapshot = self.machine.snapshots.current().unwrap_or_default();
        let durable = snapshot.branches.existing(BRANCH).map_or(FIRST, |b| b.position().accepted);
        let path = self.machine.segments.path(BRANCH, FIRST);
        if let Ok(mut bytes) = fs::read(&path) {
            bytes.iter_mut().skip((durable - FIRST) as usize).for_each(|byte| *byte = 0xEE);
            fs::write(path, bytes).unwrap();
        }
        self.machine = StateMachine::open(self.dir.path(), kept, usize::MAX).unwrap();
    }

    fn install_from(&mut self, leader: &Node, offloaded: &[u8]) {
        let Some(snapshot) = leader.machine.snapshots.current() else { return };
        if snapshot.meta.last_log_id > self.machine.state.meta.last_log_id {
            let folder = Arc::new(tokio::sync::Mutex::new(self.dir.path().join("incoming")));
            let incoming = IncomingWal::begin(folder.try_lock_owned().unwrap()).unwrap();
            let accepted = snapshot.branches.existing(BRANCH).unwrap().position().accepted;
            let mut wal = fs::read(leader.machine.segments.path(BRANCH, FIRST)).unwrap_or_default();
            wal.resize(wal.len().max((accepted - FIRST) as usize), 0);
            for piece in leader.machine.segments.deferred.all() {
                let bytes = leader.machine.segments.deferred.load(piece).unwrap();
                wal[(piece.start - FIRST) as usize..][..bytes.len()].copy_from_slice(&bytes);
            }
            wal.truncate((accepted - FIRST) as usize);
            let first = leader.machine.state.branches.existing(BRANCH).unwrap().sums().first();
            let trimmed = wal.len().min((first - FIRST) as usize);
            wal[..trimmed].copy_from_slice(&offloaded[..trimmed]);
            incoming.segments.writer().write(BRANCH, FIRST, &wal).unwrap();
            self.machine.install(snapshot, Some(incoming)).unwrap();
        }
    }

    /// The WAL that a reader would get, given what the object store has.
    fn served(&self, offloaded: &[u8]) -> Vec<u8> {
        let Some(handle) = self.machine.handles.get(BRANCH) else { return Vec::new() };
        let (end, sums) = (handle.position.borrow().end, handle.sums.lock());
        let mut wal = offloaded[..(sums.first() - FIRST) as usize].to_vec();
        while FIRST + (wal.len() as u64) < end {
            let (range, sum) = sums.covering(FIRST + wal.len() as u64).unwrap();
            let mut chunk = vec![0; (range.end - range.start) as usize];
            self.machine.segments.reader(BRANCH).read(range.start, &mut chunk).unwrap();
            assert_eq!(sum, crc32c::crc32c(&chunk));
            wal.extend(chunk);
        }
        wal
    }
}

#[derive(Debug, Clone)]
enum Step {
    Send { bytes: usize, record_bytes: usize },
    NewEpoch,
    SendFenced,
    SendElsewhere,
    SendDamaged,
    Trim { ends_record: bool },
    RemoveFiles(usize),
    CopyOut(usize),
    Snapshot(usize),
    LosePower(usize),
    FollowerApplies(usize),
    FollowerInstalls,
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![1..100usize, 1..20_000usize, PIECE_BYTES_MIN..40_000];
    prop_oneof![
        8 => (size(), size()).prop_map(|(bytes, record_bytes)| Step::Send { bytes, record_bytes }),
        2 => Just(Step::NewEpoch),
        1 => Just(Step::SendFenced),
        1 => Just(Step::SendElsewhere),
        1 => Just(Step::SendDamaged),
        3 => any::<bool>().prop_map(|ends_record| Step::Trim { ends_record }),
        3 => (0..2usize).prop_map(Step::RemoveFiles),
        2 => (0..2usize).prop_map(Step::CopyOut),
        4 => (0..2usize).prop_map(Step::Snapshot),
        2 => (0..2usize).prop_map(Step::LosePower),
        2 => (1..6usize).prop_map(Step::FollowerApplies),
        2 => Just(Step::FollowerInstalls),
    ]
}

fn run(steps: Vec<Step>) {
    let mut log = vec![create(), new_epoch(0)];
    let mut nodes = [Node::new(), Node::new()];
    let (mut primary, mut epoch, mut sent) = (Primary::default(), 1, 0);
    for (number, step) in steps.into_iter().enumerate() {
        nodes[0].apply(&log);
        match step {
            Step::Send { bytes, record_bytes } => {
                while primary.wal.len() < sent + bytes {
                    primary.write(record_bytes, number as u8);
                }
                log.push(append(epoch, sent, &primary.wal[sent..sent + bytes]));
                sent += bytes;
            }
            Step::NewEpoch => {
                log.push(new_epoch(epoch));
                (epoch, sent) = (epoch + 1, primary.whole(sent));
                primary.wal.truncate(sent);
                primary.records.retain(|record| record.1 <= sent);
            }
            Step::SendFenced | Step::SendElsewhere | Step::SendDamaged => {
                primary.write(100, number as u8);
                let mut wal = primary.wal[sent..].to_vec();
                log.push(match step {
                    Step::SendFenced => append(epoch - 1, sent, &wal),
                    Step::SendElsewhere => append(epoch, sent + 8, &wal),
                    _ => {
                        wal.iter_mut().rev().take(40).for_each(|byte| *byte ^= 0xFF);
                        append(epoch, sent, &wal)
                    }
                });
                assert!(nodes[0].apply(&log).unwrap().is_err());
            }
            Step::Trim { ends_record } => {
                if ends_record && sent < primary.wal.len() {
                    log.push(append(epoch, sent, &primary.wal[sent..]));
                    sent = primary.wal.len();
                }
                log.push(command(Action::Trim { first: FIRST + primary.whole(sent) as u64 }));
            }
            Step::RemoveFiles(node) => nodes[node].machine.remove_emptied_files(),
            // The piece is chosen and read first, and the log may cut or trim it before the copy.
            Step::CopyOut(node) => {
                let deferred = nodes[node].machine.segments.deferred.clone();
                if let Some(&piece) = deferred.all().first() {
                    let wal = deferred.load(piece);
                    nodes[node].apply(&log);
                    nodes[node].machine.copy_out(piece, wal).unwrap();
                }
            }
            Step::Snapshot(node) if nodes[node].applied() > 0 => {
                nodes[node].machine.snapshots.save(&nodes[node].stored()).unwrap();
            }
            Step::Snapshot(_) => {}
            Step::LosePower(node) => nodes[node].lose_power(&log),
            Step::FollowerApplies(count) => {
                let end = log.len().min(nodes[1].applied() + count);
                nodes[1].apply(&log[..end]);
            }
            Step::FollowerInstalls => {
                let [leader, follower] = &mut nodes;
                follower.install_from(leader, &primary.wal);
            }
        }
        nodes[0].apply(&log);
        let end = primary.whole(sent);
        let last = primary.records.iter().rfind(|record| record.1 <= sent);
        let expected = WalPosition {
            epoch,
            end: FIRST + end as u64,
            accepted: FIRST + sent as u64,
            last_record: last.map_or(ORIGIN.last_record, |record| record.0),
        };
        assert_eq!(nodes[0].machine.state.branches.existing(BRANCH).unwrap().position(), expected);
        let [leader, follower] = nodes.each_ref().map(|node| node.served(&primary.wal));
        assert!(leader == primary.wal[..end], "the leader serves other bytes");
        assert!(primary.wal.starts_with(&follower), "the follower serves other bytes");
    }
    nodes[1].apply(&log);
    assert_eq!(nodes[1].machine.state, nodes[0].machine.state);
    assert!(nodes[1].served(&primary.wal) == nodes[0].served(&primary.wal), "the members differ");
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 200, ..repeatable(64) })]

    #[test]
    fn members_serve_exactly_the_whole_accepted_records(
        steps in prop::collection::vec(step(), 20..60),
    ) {
        run(steps);
    }
}

#[test]
fn a_branch_moves_there_and_back_and_calls_out_of_turn_change_nothing() {
    let mut primary = Primary::default();
    [100, 9000, 9000].into_iter().for_each(|length| primary.write(length, 5));
    let (wal, [first, second]) = (&primary.wal, [0, 1].map(|at| primary.records[at].1));
    let (mut a, mut b) = (Node::new(), Node::new());
    let execute = |node: &mut Node, command: Command| {
        let outcome = node.machine.execute(0, &command).unwrap();
        outcome.map(|now| (now.accepted - FIRST) as usize)
    };
    let release = |node: &mut Node, serial| {
        execute(node, command(Action::Release { serial }))?;
        let handover =
            node.machine.state.branches.existing(BRANCH).unwrap().handover(BRANCH, serial);
        handover.map(|it| command(Action::Adopt(Box::new(it))))
    };
    let greet = || command(Action::Greet { tenant: ORIGIN.tenant, epoch: 1 });
    let forget = |serial| command(Action::Forget { serial });
    let elsewhere = Err(Rejection::Elsewhere(BRANCH));
    a.apply(&[create(), new_epoch(0), append(1, 0, &wal[..1000])]).unwrap().unwrap();
    assert!(execute(&mut a, forget(1)).is_err());

    let there = release(&mut a, 1).unwrap();
    for command in [greet(), new_epoch(1), create(), append(1, 1000, &wal[1000..])] {
        assert_eq!(execute(&mut a, command), elsewhere);
    }
    assert!(execute(&mut a, there.clone()).is_err(), "a move cannot be taken back");
    assert_eq!(execute(&mut b, there.clone()), Ok(first));
    assert_eq!(execute(&mut b, greet()), elsewhere, "the partial record is still to come");
    assert!(a.machine.handles.get(BRANCH).is_none() && b.machine.handles.get(BRANCH).is_none());
    assert_eq!(execute(&mut b, append(1, first, &wal[first..1000])), Ok(1000));
    assert_eq!(execute(&mut b, append(1, 1000, &wal[1000..second])), Ok(second));
    assert_eq!(execute(&mut b, there.clone()), Ok(second));
    assert_eq!(execute(&mut a, forget(1)), Ok(first));
    assert_eq!(release(&mut a, 1).unwrap().to_string(), there.to_string());

    let back = release(&mut b, 2).unwrap();
    assert!(execute(&mut b, there).is_err());
    assert_eq!(execute(&mut a, back), Ok(second));
    assert!(release(&mut a, 1).is_err() && release(&mut a, 2).is_err());
    assert_eq!(execute(&mut a, forget(1)), Ok(second));
    assert_eq!(execute(&mut a, new_epoch(0)), Ok(second), "the claim of the epoch is kept");
    assert_eq!(execute(&mut a, append(1, second, &wal[second..])), Ok(wal.len()));
    assert_eq!(execute(&mut b, greet()), elsewhere);
    assert!(a.served(wal) == *wal);
}

#[test]
fn an_interrupted_creation_can_be_repeated_or_replaced() {
    let piece = |checksum, offset, fill| {
        let origin = WalOrigin { start: FIRST + 200, prefix_checksum: checksum, ..ORIGIN };
        command(Action::Create { origin, start: FIRST + offset, wal: vec![fill; 100].into() })
    };
    let mut node = Node::new();
    let mut execute = |command| node.machine.execute(0, &command).unwrap().map(|now| now.end);
    assert_eq!(execute(piece(1, 0, b'a')), Ok(FIRST));
    assert_eq!(execute(new_epoch(0)), Err(Rejection::NoBranch(BRANCH)));
    assert_eq!(execute(piece(2, 100, b'x')), Err(Rejection::OtherOrigin(BRANCH)));
    assert_eq!(execute(piece(2, 0, b'b')), Ok(FIRST));
    assert_eq!(execute(piece(1, 100, b'x')), Err(Rejection::OtherOrigin(BRANCH)));
    assert_eq!(execute(piece(2, 0, b'b')), Ok(FIRST));
    assert_eq!(execute(piece(2, 100, b'c')), Ok(FIRST + 200));
    assert_eq!(execute(piece(2, 0, b'b')), Ok(FIRST + 200));
    assert_eq!(execute(piece(1, 0, b'x')), Err(Rejection::OtherOrigin(BRANCH)));
    assert_eq!(node.served(&[]), [[b'b'; 100], [b'c'; 100]].concat());
}

/// The encodings follow openraft's and the scanner's types. If this fails, the stored
/// formats and the peer protocol have changed, and each needs a new version.
#[test]
fn encodings_have_not_changed() {
    let mut primary = Primary::default();
    primary.write(9000, 5);
    let greet = command(Action::Greet { tenant: ORIGIN.tenant, epoch: 1 });
    let log = [create(), new_epoch(0), greet, append(1, 0, &primary.wal[..8200])];
    let mut node = Node::new();
    node.apply(&log).unwrap().unwrap();
    let log_id = node.machine.state.meta.last_log_id.unwrap();
    let entries =
        log.map(|each| crate::raft::Entry { log_id, payload: EntryPayload::Normal(each) });
    let entries = postcard::to_stdvec(&(entries, crate::raft::Vote::new(4, 5))).unwrap();
    let snapshot = FORMAT.encode(&node.stored());
    assert_eq!((crc32c::crc32c(&entries), crc32c::crc32c(&snapshot)), (1210809187, 113016966));
}
