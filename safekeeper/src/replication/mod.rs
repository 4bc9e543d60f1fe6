//! The port on which readers get WAL, by Postgres's physical replication protocol.

mod backup;
mod backup_options;
mod command;
mod lag;
mod login;
mod session;
mod slots;
mod stream;
mod wire;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use flint_client::ControllerAccess;
use flint_proto::BranchId;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use self::command::{Command, EPOCH, REPORTED};
use self::session::Session;
use self::wire::{INT8_OID, Stop, TEXT_OID, Wire, sqlstate, take_string, violation};
use crate::listen::{HANDSHAKE_WAIT, log_client_event, say_goodbye};
use crate::lobby::Visitor;
use crate::member::Member;
use crate::seats::Seat;

/// How long a client that is not streaming may say nothing.
const IDLE_WAIT: Duration = Duration::from_secs(600);

pub async fn serve(
    member: Arc<Member>,
    controllers: Option<ControllerAccess>,
    listener: TcpListener,
) -> anyhow::Result<()> {
    let handle = |socket, visitor| handle(member.clone(), controllers.clone(), socket, visitor);
    member.ports.replication.serve(listener, member.shutdown.clone(), handle).await
}

async fn handle(
    member: Arc<Member>,
    controllers: Option<ControllerAccess>,
    socket: TcpStream,
    visitor: Visitor,
) {
    let Ok(client) = socket.peer_addr() else { return };
    let Ok(Ok((socket, may_go_on))) = timeout(HANDSHAKE_WAIT, login::negotiate(socket)).await
    else {
        return log_client_event(format_args!("no TLS handshake with {client}"));
    };
    let mut wire = Wire::new(socket, client);
    // The seat is kept until the socket is closed.
    let mut seat = None;
    let stop = tokio::select! {
        biased;
        () = std::future::ready(()), if !may_go_on => {
            Stop::Fatal(sqlstate::INVALID_AUTHORIZATION, "this safekeeper requires TLS".into())
        }
        () = member.shutdown.cancelled() => {
            let text = "terminating connection due to administrator command";
            Stop::Fatal(sqlstate::ADMIN_SHUTDOWN, text.into())
        }
        limit = visitor.eviction() => Stop::Fatal(sqlstate::TOO_MANY_CONNECTIONS, limit),
        Err(stop) = converse(&member, controllers, &mut wire, &visitor, &mut seat) => stop,
    };
    if let Stop::Error(code, text) | Stop::Fatal(code, text) = stop {
        log_client_event(format_args!("closing the replication connection from {client}: {text}"));
        wire.out.error("FATAL", code, &text);
        say_goodbye(&mut wire.socket, &wire.out.0).await;
    }
}

async fn converse(
    member: &Member,
    controllers: Option<ControllerAccess>,
    wire: &mut Wire,
    visitor: &Visitor,
    seat: &mut Option<Seat>,
) -> Result<Infallible, Stop> {
    let login = timeout(HANDSHAKE_WAIT, login::authenticate(wire, &member.token)).await;
    let login = login.map_err(|_| violation("the login did not finish in time"))??;
    let unknown = |text: String| Stop::Fatal(sqlstate::INVALID_AUTHORIZATION, text);
    // The error omits the name, because a client that mixed up its settings has the token there.
    let branch: BranchId = login.user.parse().map_err(|_| {
        unknown("the user name must be a branch's id, of 32 hexadecimal digits".into())
    })?;
    let foreign = || unknown(format!("branch {branch} does not exist"));
    let missing = || match member.handles.get(branch) {
        None if !member.handles.is_deleted(branch) => session::withdrawn(member, branch),
        _ => foreign(),
    };
    let find = || {
        let handle = member.handles.get(branch);
        handle.filter(|found| login.claims.is_none_or(|it| it.is_for(found.origin.tenant, branch)))
    };
    // The seat is taken before the wait for the leader, during which the lobby could turn over.
    // Only the storage token can ask for a branch whose tenant is not known yet.
    let (seats, tenant) = match (login.claims, find()) {
        (Some(claims), _) if claims.branch != branch => return Err(foreign()),
        (Some(claims), _) => (&member.ports.readers, claims.tenant),
        (None, Some(handle)) => (&member.ports.page_servers, handle.origin.tenant),
        (None, None) => {
            catch_up(member).await?;
            (&member.ports.page_servers, find().ok_or_else(missing)?.origin.tenant)
        }
    };
    let full = |limit| Stop::Fatal(sqlstate::TOO_MANY_CONNECTIONS, limit);
    let seat = seat.insert(seats.take(tenant).map_err(full)?);
    visitor.leave();
    catch_up(member).await?;
    let handle = find().ok_or_else(missing)?;

    let claims = login.claims;
    let session = Session {
        member,
        wire,
        branch,
        handle,
        login,
        seat,
        controllers,
        id: session::new_id(),
        reported_epoch: None,
        temporary_slots: Vec::new(),
    };
    tokio::select! {
        biased;
        why = member.revoked.wait_for(claims) => Err(session::revoked(why)),
        stop = session.run() => stop,
    }
}

/// Without this a restarted or lagging member would report an old end or an old epoch.
async fn catch_up(member: &Member) -> Result<(), Stop> {
    member
        .catch_up()
        .await
        .map_err(|why| Stop::Fatal(sqlstate::CANNOT_CONNECT_NOW, why.to_string()))
}

impl Session<'_> {
    async fn run(mut self) -> Result<Infallible, Stop> {
        self.check_branch()?;
        self.wire.out.message(b'R', |out| out.put_u32(0));
        for (name, value) in REPORTED {
            self.wire.out.parameter(name, value);
        }
        // pg_basebackup names its temporary slot after this id. Nothing can be cancelled with the key.
        self.wire.out.message(b'K', |out| [self.id, 0].into_iter().for_each(|it| out.put_u32(it)));
        // A backup's WAL is kept until its client leaves, or sends another command.
        let mut _last_backup = None;
        loop {
            let epoch = *self.handle.epoch.borrow();
            self.report_epoch(epoch);
            self.wire.out.message(b'Z', |out| out.put_u8(b'I'));
            self.wire.flush().await?;
            let query = self.next_query().await?;
            match self.execute(&query).await {
                Ok(backup) => _last_backup = backup,
                Err(Stop::Error(code, text)) => self.wire.out.error("ERROR", code, &text),
                Err(stop) => return Err(stop),
            }
        }
    }

    async fn catch_up(&self) -> Result<(), Stop> {
        catch_up(self.member).await?;
        self.check_branch()
    }

    async fn next_query(&mut self) -> Result<String, Stop> {
        loop {
            let message = timeout(IDLE_WAIT, self.wire.read()).await.map_err(|_| {
                let text = format!("no command came for {IDLE_WAIT:?}");
                Stop::Fatal(sqlstate::IDLE_SESSION_TIMEOUT, text)
            })?;
            self.seat.wait_for_turn().await;
            match message? {
                (b'Q', mut body) => return take_string(&mut body),
                (b'X', _) => return Err(Stop::Gone),
                // These messages are left over from a copy that has ended.
                (b'd' | b'c' | b'f', _) => {}
                (tag, _) => {
                    let rule = "a replication connection takes only simple queries";
                    return Err(violation(format!("{rule}, not message {:?}", char::from(tag))));
                }
            }
        }
    }

    async fn execute(&mut self, query: &str) -> Result<Option<backup::Frames>, Stop> {
        match command::parse(query)? {
            Command::Empty => self.wire.out.message(b'I', |_| {}),
            Command::IdentifySystem => {
                self.catch_up().await?;
                let system_id = self.handle.origin.system_id.to_string();
                let end = self.handle.position.borrow().end.to_string();
                self.wire.out.row(&[
                    ("systemid", TEXT_OID, Some(&system_id)),
                    ("timeline", INT8_OID, Some("1")),
                    ("xlogpos", TEXT_OID, Some(&end)),
                    ("dbname", TEXT_OID, None),
                ]);
                self.wire.out.complete("IDENTIFY_SYSTEM");
            }
            Command::Show(name, value) => self.show(name, value),
            Command::ShowEpoch => {
                self.catch_up().await?;
                let epoch = self.handle.epoch.borrow().to_string();
                self.show(EPOCH, &epoch);
            }
            Command::Start(start) => {
                self.check_start(start).await?;
                self.stream(start, None).await?;
            }
            Command::StartWithSlot(slot, start) => self.stream_with_slot(&slot, start).await?,
            Command::CreateSlot { name, is_temporary, reserves_wal } => {
                self.catch_up().await?;
                self.create_slot(&name, is_temporary, reserves_wal).await?;
            }
            Command::ReadSlot(name) => self.read_slot(&name).await?,
            Command::DropSlot(name) => self.drop_slot(&name).await?,
            Command::BaseBackup(request) => return self.base_backup(&request).await.map(Some),
        }
        Ok(None)
    }

    fn show(&mut self, name: &str, value: &str) {
        self.wire.out.row(&[(name, TEXT_OID, Some(value))]);
        self.wire.out.complete("SHOW");
    }
}

pub fn decode_as_every_message(bytes: &[u8]) {
    let body = bytes::Bytes::copy_from_slice(bytes);
    login::parse_parameters(body.clone()).ok();
    stream::parse_reply(body).ok();
    command::parse(&String::from_utf8_lossy(bytes)).ok();
}
