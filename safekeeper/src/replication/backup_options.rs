//! The options of `BASE_BACKUP`.

use flint_proto::base_backup::{Checksum, Request, WalMethod};

use super::wire::{Stop, sqlstate, unsupported};

/// Postgres has the same limits.
const LABEL_BYTES_MAX: usize = 1024;
const RATES: std::ops::RangeInclusive<u32> = 32..=1 << 20;

pub fn no_increments() -> Stop {
    unsupported("incremental backups are not supported; take a full one")
}

fn syntax() -> Stop {
    Stop::Error(sqlstate::SYNTAX_ERROR, "write BASE_BACKUP [(OPTION [VALUE], ...)]".into())
}

/// Splits the command into each option's name, in lower case, and its value without quotes.
fn options(command: &str) -> Option<Vec<(String, Option<String>)>> {
    let rest = command.get("BASE_BACKUP".len()..)?.trim();
    if rest.is_empty() {
        return Some(Vec::new());
    }
    let mut is_quoted = false;
    let ends_option = |it: char| {
        is_quoted ^= it == '\'';
        it == ',' && !is_quoted
    };
    let parse = |option: &str| {
        let (name, value) = option.trim().split_once(char::is_whitespace).unwrap_or((option, ""));
        let value = match value.trim().strip_prefix('\'') {
            Some(quoted) => Some(quoted.strip_suffix('\'')?.replace("''", "'")),
            None => Some(value.trim().to_owned()).filter(|it| !it.is_empty()),
        };
        Some((name.trim().to_lowercase(), value))
    };
    rest.strip_prefix('(')?.strip_suffix(')')?.split(ends_option).map(parse).collect()
}

pub fn parse(command: &str) -> Result<Request, Stop> {
    let (mut label, mut kilobytes_per_second) = ("base backup".to_owned(), None);
    let (mut has_wal, mut awaits_archive) = (false, true);
    let (mut has_manifest, mut encodes_paths, mut checksum) = (false, false, Checksum::Crc32c);
    for (name, value) in options(command).ok_or_else(syntax)? {
        let invalid = || {
            let text = format!("invalid value for the base backup option \"{name}\"");
            Stop::Error(sqlstate::INVALID_PARAMETER_VALUE, text)
        };
        let word = value.as_deref().unwrap_or("true").to_lowercase();
        let flag = || match &*word {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err(invalid()),
        };
        match (&*name, &*word) {
            ("label", _) => {
                label = value.filter(|it| it.len() <= LABEL_BYTES_MAX).ok_or_else(invalid)?
            }
            ("wal", _) => has_wal = flag()?,
            ("wait", _) => awaits_archive = flag()?,
            ("manifest", "force-encode") => (has_manifest, encodes_paths) = (true, true),
            ("manifest", _) => has_manifest = flag()?,
            ("manifest_checksums", _) => checksum = Checksum::named(&word).ok_or_else(invalid)?,
            ("max_rate", _) => {
                let rate = word.parse().ok().filter(|it| RATES.contains(it));
                kilobytes_per_second = Some(rate.ok_or_else(invalid)?);
            }
            // A backup makes no checkpoint, always has its size, and has no tablespace elsewhere.
            // The page server checks its own checksums.
            ("checkpoint", "fast" | "spread") | ("target", "client") | ("compression", "none") => {}
            ("progress" | "tablespace_map" | "verify_checksums", _) => drop(flag()?),
            ("checkpoint", _) => return Err(invalid()),
            ("incremental", _) => return Err(no_increments()),
            ("target" | "target_detail", _) => {
                return Err(unsupported("a backup can go only to the client; leave out --target"));
            }
            ("compression" | "compression_detail", _) => {
                return Err(unsupported(
                    "only the client can compress a backup, as with --compress=client-zstd",
                ));
            }
            _ => return Err(unsupported(format!("unrecognized base backup option \"{name}\""))),
        }
    }
    let wal = match (has_wal, awaits_archive) {
        (true, _) => WalMethod::Fetch,
        (false, false) => WalMethod::Stream,
        (false, true) => WalMethod::Archive,
    };
    let manifest = has_manifest.then_some(checksum);
    Ok(Request { label, wal, manifest, encodes_paths, kilobytes_per_second })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text_and_bad_options_are_errors() {
        let request = parse("BASE_BACKUP ( LABEL 'It''s (a), WAL ',  WAIT 0, MANIFEST 'yes')").ok();
        let found = request.map(|it| (it.label, it.wal, it.manifest));
        assert_eq!(
            found,
            Some(("It's (a), WAL ".into(), WalMethod::Stream, Some(Checksum::Crc32c)))
        );
        assert_eq!(parse("base_backup").ok().map(|it| it.wal), Some(WalMethod::Archive));
        for wrong in ["WAL", "(WAL", "()", "(LABEL 'a)", "(LABEL)", "(MAX_RATE 0)", "(WAL 2)"] {
            assert!(parse(&format!("BASE_BACKUP {wrong}")).is_err(), "{wrong}");
        }
    }
}
