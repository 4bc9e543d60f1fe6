//! Reading the source's configuration files, with Postgres's own parser.
//!
//! The parser runs in an empty cluster of its own, because the settings are needed before the copy
//! can be recovered. This command opens the files and follows their includes, because the user
//! that runs our Postgres may have no right to read them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use flint_host::files::if_found;
use flint_proto::agent_api::Settings;

use super::files::names_in;
use super::offline::{FIRST_DATABASE, OfflineCluster, in_hex};

/// Postgres has the same limit on nested includes.
pub const DEPTH_MAX: usize = 10;
pub const HBA_FILE: &str = "hba_file";
/// This goes before each name, so that Postgres knows none of them and acts on none.
const PREFIX: &str = "_";
/// `pg_file_settings` parses the configuration file anew. Postgres would not start with names that
/// it does not know, so these statements put the input in that file's place once it has started.
const REPLACE_FILE: &str = "select lo_import('input.conf', 1);\n\n\
    select lo_export(1, 'postgresql.conf');\n\nselect lo_unlink(1);\n\n";
const ENTRIES: &str = "select json_build_array(sourceline, name, setting) from pg_file_settings";

/// Returns the settings in the files of `data`, and in the last arguments of its server. They always
/// have `hba_file`. The empty cluster is made in the folder of `parser`.
pub async fn read(data: &Path, parser: &OfflineCluster) -> anyhow::Result<Settings> {
    parser.initdb(&[]).await?;
    // Debian keeps postgresql.conf elsewhere, and a stopped server's last arguments say where.
    let arguments = fs::read_to_string(data.join("postmaster.opts")).unwrap_or_default();
    let (folder, given) = parse_arguments(&arguments);
    // If -D names a data directory, that is this one or the one that it was copied from.
    let is_configuration = |it: &&Path| {
        it.is_absolute() && it.join("postgresql.conf").exists() && !it.join("PG_VERSION").exists()
    };
    let folder = folder.map(Path::new).filter(is_configuration).unwrap_or(data);
    let main = given.get("config_file").map_or(folder.join("postgresql.conf"), |it| data.join(it));
    let mut settings = read_file(&main, parser, 0).await?;
    settings.extend(read_file(&data.join("postgresql.auto.conf"), parser, 0).await?);
    settings.extend(given);
    let hba = settings.get(HBA_FILE).map_or(folder.join("pg_hba.conf"), |it| data.join(it));
    settings.insert(HBA_FILE.into(), hba.to_string_lossy().into());
    Ok(settings)
}

/// Returns the folder after `-D` in the text of `postmaster.opts`, and the settings.
fn parse_arguments(text: &str) -> (Option<&str>, Settings) {
    let (mut folder, mut settings) = (None, Settings::new());
    let mut words = text.trim_end().split(" \"").skip(1).map(|it| it.trim_end_matches('"'));
    while let Some(word) = words.next() {
        let Some((flag @ ("-D" | "-c" | "--"), rest)) = word.split_at_checked(2) else { continue };
        let value = if rest.is_empty() { words.next().unwrap_or_default() } else { rest };
        if flag == "-D" {
            folder = Some(value);
        } else if let Some((name, value)) = value.split_once('=') {
            settings.insert(name.replace('-', "_").to_ascii_lowercase(), value.into());
        }
    }
    (folder, settings)
}

/// Returns the files that `include_dir` takes from a folder with these names in it, in their order.
pub fn included_from_folder(folder: &Path, mut names: Vec<String>) -> Vec<PathBuf> {
    // Postgres passes over hidden files, and does not go into folders.
    names.retain(|name| !name.starts_with('.') && name.ends_with(".conf"));
    names.sort();
    names.iter().map(|name| folder.join(name)).filter(|file| !file.is_dir()).collect()
}

async fn read_file(path: &Path, parser: &OfflineCluster, depth: usize) -> anyhow::Result<Settings> {
    ensure!(depth <= DEPTH_MAX, "{} is included too deeply", path.display());
    let failed = || format!("cannot read {}", path.display());
    let mut settings = Settings::new();
    let Some(text) = if_found(fs::read(path)).with_context(failed)? else { return Ok(settings) };
    let entries = parse(&String::from_utf8_lossy(&text), parser).await.with_context(failed)?;
    for (name, value) in entries {
        let included = path.parent().unwrap_or(path).join(&value);
        let mut files = Vec::new();
        match name.as_str() {
            "include" | "include_if_exists" => files.push(included),
            "include_dir" => {
                files = included_from_folder(&included, names_in(&included).unwrap_or_default())
            }
            _ => drop(settings.insert(name, value)),
        }
        for file in files {
            settings.extend(Box::pin(read_file(&file, parser, depth + 1)).await?);
        }
    }
    Ok(settings)
}

/// Returns the names and values in the text of one file, in their order.
async fn parse(text: &str, parser: &OfflineCluster) -> anyhow::Result<Vec<(String, String)>> {
    let lines = text.lines().map(|line| match line.trim_start() {
        line if line.is_empty() || line.starts_with('#') => "\n".into(),
        line => format!("{PREFIX}{line}\n"),
    });
    parser.write("input.conf", lines.collect::<String>())?;
    parser.write("postgresql.conf", "")?;
    let rows = parser.sql(FIRST_DATABASE, &format!("{REPLACE_FILE}{}", in_hex(ENTRIES))).await?;
    let entry = |row: &Vec<u8>| {
        let row: (u32, Option<String>, _) = serde_json::from_str(&String::from_utf8_lossy(row))?;
        match row {
            (_, Some(name), Some(value)) => Ok((name[PREFIX.len()..].to_ascii_lowercase(), value)),
            (line, ..) => bail!("line {line} has a syntax error"),
        }
    };
    rows.iter().map(entry).collect()
}
