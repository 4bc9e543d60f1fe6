//! The replication commands that a safekeeper has, and its settings.

use flint_pg::Lsn;
use flint_proto::base_backup;

use super::backup_options;
use super::wire::{Stop, sqlstate, unsupported};

/// The settings that are reported at login. Clients check some, and choose a host by others.
pub const REPORTED: &[(&str, &str)] = &[
    ("server_version", flint_pg::VERSION),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
    ("default_transaction_read_only", "off"),
    ("in_hot_standby", "off"),
];
const OTHERS: &[(&str, &str)] =
    &[("wal_segment_size", "16MB"), ("wal_block_size", "8192"), ("data_directory_mode", "0700")];
pub const EPOCH: &str = "flint.epoch";

pub enum Command {
    Empty,
    IdentifySystem,
    Show(&'static str, &'static str),
    ShowEpoch,
    Start(Lsn),
    StartWithSlot(String, Lsn),
    CreateSlot { name: String, is_temporary: bool, reserves_wal: bool },
    ReadSlot(String),
    DropSlot(String),
    BaseBackup(base_backup::Request),
}

pub fn parse(text: &str) -> Result<Command, Stop> {
    let typed = text.trim().trim_end_matches(';');
    let text = typed.to_lowercase().replace(['(', ')', ','], " ");
    let words: Vec<&str> = text.split_whitespace().collect();
    match words[..] {
        [] => Ok(Command::Empty),
        ["identify_system"] => Ok(Command::IdentifySystem),
        ["show", name] => show(name.trim_matches('"')),
        ["start_replication", "slot", name, ref rest @ ..] => {
            Ok(Command::StartWithSlot(slot_name(name)?, start_lsn(rest)?))
        }
        ["start_replication", ref rest @ ..] => start_lsn(rest).map(Command::Start),
        ["create_replication_slot", name, ref rest @ ..] => {
            let after = rest.strip_prefix(&["temporary"]);
            let (is_temporary, reserves_wal) =
                (after.is_some(), reserves_wal(after.unwrap_or(rest))?);
            Ok(Command::CreateSlot { name: slot_name(name)?, is_temporary, reserves_wal })
        }
        ["base_backup", ..] => backup_options::parse(typed).map(Command::BaseBackup),
        ["upload_manifest"] => Err(backup_options::no_increments()),
        ["read_replication_slot", name] => slot_name(name).map(Command::ReadSlot),
        ["drop_replication_slot", name] | ["drop_replication_slot", name, "wait"] => {
            slot_name(name).map(Command::DropSlot)
        }
        _ => Err(unsupported(
            "a safekeeper has only IDENTIFY_SYSTEM, SHOW, START_REPLICATION, BASE_BACKUP and the \
             commands for physical slots",
        )),
    }
}

fn slot_name(word: &str) -> Result<String, Stop> {
    let name = word.trim_matches('"');
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    if (1..=63).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(name.into());
    }
    let text = "a replication slot's name has 1 to 63 lower-case letters, digits and underscores";
    Err(Stop::Error(sqlstate::INVALID_NAME, text.into()))
}

fn reserves_wal(words: &[&str]) -> Result<bool, Stop> {
    match words {
        ["physical"] | ["physical", "reserve_wal", "false" | "off" | "0"] => Ok(false),
        ["physical", "reserve_wal"] | ["physical", "reserve_wal", "true" | "on" | "1"] => Ok(true),
        _ => Err(unsupported(
            "a safekeeper has only physical slots; a logical one belongs on the primary",
        )),
    }
}

fn show(name: &str) -> Result<Command, Stop> {
    match REPORTED.iter().chain(OTHERS).find(|(known, _)| known.eq_ignore_ascii_case(name)) {
        Some((name, value)) => Ok(Command::Show(name, value)),
        None if name == EPOCH => Ok(Command::ShowEpoch),
        None => Err(Stop::Error(
            sqlstate::UNDEFINED_OBJECT,
            format!("unrecognized configuration parameter \"{name}\""),
        )),
    }
}

fn start_lsn(words: &[&str]) -> Result<Lsn, Stop> {
    let syntax = |text: String| Stop::Error(sqlstate::SYNTAX_ERROR, text);
    match words.strip_prefix(&["physical"]).unwrap_or(words) {
        [lsn] | [lsn, "timeline", "1"] => lsn.parse().map_err(|error| syntax(format!("{error}"))),
        [_, "timeline", other] => Err(Stop::Error(
            sqlstate::INVALID_PARAMETER_VALUE,
            format!("requested timeline {other} is not in this server's history: it has only 1"),
        )),
        _ => Err(syntax("write START_REPLICATION [SLOT name] [PHYSICAL] X/X [TIMELINE 1]".into())),
    }
}
