//! Settings from flags, the environment and a TOML file, in that order of precedence.
//!
//! A service declares its flags with clap. `--listen-http` can then also be
//! given as `FLINT_LISTEN_HTTP`, or as `listen_http` in the file that
//! `--config` names. A flag that repeats is a comma-separated list in the
//! environment and an array in the file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches, Parser};
use toml::Value;

/// The settings that every service takes.
#[derive(Debug, clap::Args)]
pub struct Common {
    /// The format of the log
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    pub log_format: String,
    /// Turns on TLS between services: the folder that `flint certificate` writes, or for an agent its subfolder "agent"
    #[arg(long, value_name = "FOLDER")]
    pub tls: Option<String>,
}

/// Reads the settings of a process that was started with these arguments.
pub fn parse_from<S: Parser>(arguments: Vec<OsString>) -> Result<(S, Common), clap::Error> {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE.toml")
        .value_parser(clap::value_parser!(PathBuf))
        .help("A file of settings; flags and the environment override it");
    let common = Common::augment_args(Command::new(""));
    let command = S::command().args(common.get_arguments()).arg(config);
    let mut command = command.mut_args(with_environment);

    // The file may supply required settings, so it is found before they are checked.
    let first_look = command.clone().ignore_errors(true).try_get_matches_from(&arguments)?;
    if let Some(path) = first_look.get_one::<PathBuf>("config") {
        command = with_file(command, path).map_err(|error| {
            clap::Error::raw(ErrorKind::InvalidValue, format!("{}: {error:#}\n", path.display()))
        })?;
    }
    let matches = command.try_get_matches_from(arguments)?;
    Ok((S::from_arg_matches(&matches)?, Common::from_arg_matches(&matches)?))
}

fn key_of(arg: &Arg) -> Option<String> {
    arg.get_long().map(|long| long.replace('-', "_"))
}

fn repeats(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

fn with_environment(arg: Arg) -> Arg {
    let Some(key) = key_of(&arg) else { return arg };
    let arg = if repeats(&arg) { arg.value_delimiter(',') } else { arg };
    arg.env(format!("FLINT_{}", key.to_uppercase()))
}

/// Makes the file's values the flags' defaults.
fn with_file(mut command: Command, path: &Path) -> anyhow::Result<Command> {
    let text = std::fs::read_to_string(path).context("cannot read the file")?;
    let table: toml::Table = text.trim_start_matches('\u{feff}').parse()?;
    for (key, value) in table {
        let settings = || command.get_arguments().filter(|arg| arg.get_id() != "config");
        let Some(arg) = settings().find(|arg| key_of(arg) == Some(key.replace('-', "_"))) else {
            let known: Vec<_> = settings().filter_map(key_of).collect();
            bail!("unknown setting {key:?}; the settings are {}", known.join(", "));
        };
        let values = match value {
            Value::Array(items) if repeats(arg) => items,
            single => vec![single],
        };
        let values = values.into_iter().map(|value| match value {
            Value::String(text) => Ok(text),
            Value::Array(_) | Value::Table(_) => {
                bail!("setting {key:?} takes a plain value")
            }
            other => Ok(other.to_string()),
        });
        let values = values.collect::<anyhow::Result<Vec<_>>>()?;
        // Each value is parsed alone first, so that a bad value is blamed on the file.
        let alone = Arg::new("value").value_name(&key).value_parser(arg.get_value_parser().clone());
        for value in &values {
            let parsed = Command::new("").arg(&alone).try_get_matches_from(["", "--", value]);
            ensure!(parsed.is_ok(), "{value:?} is not a valid value for setting {key:?}");
        }
        let id = arg.get_id().clone();
        command = command.mut_arg(id, |arg| arg.required(false).default_values(values));
    }
    Ok(command)
}

/// A unit may be in any letter case, except that `M` is refused.
pub fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    if text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!(
            "{text:?} is ambiguous: M could mean minutes or months; write m or min, or else months"
        ));
    }
    humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .map_err(|_| format!("{text:?} is not a length of time; write it like 90s, 10m, 2h or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Parser)]
    struct Settings {
        #[arg(long)]
        listen_http: String,
        #[arg(long, default_value_t = 1)]
        id: u64,
        #[arg(long)]
        member: Vec<String>,
    }

    fn parse_with(file: &str, flags: &[&str]) -> Result<Settings, String> {
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&path, file).unwrap();
        let mut arguments = vec!["service".into(), "--config".into(), path.path().into()];
        arguments.extend(flags.iter().map(OsString::from));
        parse_from(arguments).map(|(own, _)| own).map_err(|error| error.to_string())
    }

    #[test]
    fn file_with_bom_and_crlf_supplies_required_settings_and_flags_win() {
        let file = "\u{feff}listen_http = 'a:1'\r\nid = 7\r\nmember = ['x', 'y']\r\n";
        let member = vec!["x".into(), "y".into()];
        let expected = Settings { listen_http: "a:1".into(), id: 9, member };
        assert_eq!(parse_with(file, &["--id", "9"]), Ok(expected));
    }

    #[test]
    fn mistakes_in_the_file_are_named() {
        let error = |file| parse_with(file, &["--listen-http", "a:1"]).unwrap_err();
        assert!(error("lisen_http = 'a:1'").contains("unknown setting \"lisen_http\""));
        assert!(error("id = 'one'").contains("\"one\" is not a valid value for setting \"id\""));
        assert!(error("id = [1, 2]").contains("\"id\" takes a plain value"));
    }
}
