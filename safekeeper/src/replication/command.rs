//! The replication commands that a safekeeper has, and its settings.

use flint_pg::Lsn;

use super::wire::{Stop, sqlstate};

/// Reported at login. Clients check some, and choose among a cluster's hosts by others.
pub const REPORTED: &[(&str, &str)] = &[
    ("server_version", "18.6"),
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

#[derive(Debug, PartialEq)]
pub enum Command {
    Empty,
    IdentifySystem,
    Show(&'static str, &'static str),
    ShowEpoch,
    StartReplication(Lsn),
}

pub fn parse(text: &str) -> Result<Command, Stop> {
    let text = text.trim().trim_end_matches(';').to_lowercase();
    let words: Vec<&str> = text.split_whitespace().collect();
    let unsupported = |text: &str| Err(Stop::Error(sqlstate::FEATURE_NOT_SUPPORTED, text.into()));
    match words[..] {
        [] => Ok(Command::Empty),
        ["identify_system"] => Ok(Command::IdentifySystem),
        ["show", name] => show(name.trim_matches('"')),
        ["start_replication", "slot", ..] => unsupported(NO_SLOTS),
        [command, ..] if command.ends_with("_replication_slot") => unsupported(NO_SLOTS),
        ["start_replication", "physical", ref rest @ ..] | ["start_replication", ref rest @ ..] => {
            start_replication(rest)
        }
        _ => unsupported("a safekeeper has only IDENTIFY_SYSTEM, SHOW and START_REPLICATION"),
    }
}

const NO_SLOTS: &str = "a safekeeper has no replication slots; stream without one";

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

fn start_replication(words: &[&str]) -> Result<Command, Stop> {
    let syntax = |text: String| Stop::Error(sqlstate::SYNTAX_ERROR, text);
    match words {
        [lsn] | [lsn, "timeline", "1"] => {
            lsn.parse().map(Command::StartReplication).map_err(|error| syntax(format!("{error}")))
        }
        [_, "timeline", other] => Err(Stop::Error(
            sqlstate::INVALID_PARAMETER_VALUE,
            format!("requested timeline {other} is not in this server's history: it has only 1"),
        )),
        _ => Err(syntax("write START_REPLICATION [PHYSICAL] X/X [TIMELINE 1]".into())),
    }
}
