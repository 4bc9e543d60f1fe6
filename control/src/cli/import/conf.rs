//! Reading a stopped server's configuration files.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};
use flint_proto::agent_api::Settings;

/// As Postgres has it.
const DEPTH_MAX: usize = 10;

/// Debian keeps `postgresql.conf` elsewhere, and a stopped server's last arguments say where.
pub fn read(data: &Path) -> anyhow::Result<Settings> {
    let arguments = fs::read_to_string(data.join("postmaster.opts")).unwrap_or_default();
    let elsewhere = arguments.split('"').find_map(|argument| argument.split_once("config_file="));
    let main = data.join(elsewhere.map_or("postgresql.conf", |(_, path)| path));
    let mut settings = Settings::new();
    for file in [main, data.join("postgresql.auto.conf")] {
        read_file(&file, &mut settings, 0)?;
    }
    Ok(settings)
}

fn read_file(path: &Path, settings: &mut Settings, depth: usize) -> anyhow::Result<()> {
    ensure!(depth <= DEPTH_MAX, "{} is included too deeply", path.display());
    let text = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    for (name, value) in String::from_utf8_lossy(&text).lines().filter_map(parse_line) {
        let included = path.parent().unwrap_or(path).join(&value);
        match name.as_str() {
            "include" | "include_if_exists" => read_file(&included, settings, depth + 1)?,
            "include_dir" => {
                let files = fs::read_dir(included).into_iter().flatten().flatten();
                let mut files: Vec<_> = files.map(|entry| entry.path()).collect();
                files.retain(|file| file.extension() == Some("conf".as_ref()));
                files.sort();
                files.iter().try_for_each(|file| read_file(file, settings, depth + 1))?;
            }
            _ => drop(settings.insert(name, value)),
        }
    }
    Ok(())
}

fn parse_line(line: &str) -> Option<(String, String)> {
    let line = line.trim_start();
    let (name, rest) =
        line.split_at(line.find(|it: char| "=#'".contains(it) || it.is_whitespace())?);
    let rest = rest.trim_start();
    let rest = rest.strip_prefix('=').unwrap_or(rest).trim_start();
    let value = match rest.strip_prefix('\'') {
        Some(quoted) => unquote(quoted)?,
        None => rest.split('#').next()?.trim_end().to_owned(),
    };
    (!name.is_empty()).then(|| (name.to_ascii_lowercase(), value))
}

/// Reads up to the closing quote.
fn unquote(text: &str) -> Option<String> {
    let (mut value, mut characters) = (String::new(), text.chars().peekable());
    loop {
        value.push(match characters.next()? {
            '\'' if characters.next_if_eq(&'\'').is_none() => return Some(value),
            '\\' => match characters.next()? {
                'n' => '\n',
                't' => '\t',
                other => other,
            },
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_postgres_reads_them() {
        for (line, expected) in [
            ("  TimeZone = 'Asia/Tokyo'\t# comment", Some(("timezone", "Asia/Tokyo"))),
            ("work_mem 4MB#comment\r", Some(("work_mem", "4MB"))),
            (r"my.note='it''s \' # \\'", Some(("my.note", r"it's ' # \"))),
            ("search_path = ''", Some(("search_path", ""))),
            ("#port = 5432", None),
            ("a = 'unfinished", None),
            ("", None),
        ] {
            let found = parse_line(line);
            assert_eq!(found.as_ref().map(|(name, value)| (&**name, &**value)), expected);
        }
    }
}
