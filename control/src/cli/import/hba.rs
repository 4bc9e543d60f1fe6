//! Gathering the lines of the source's `pg_hba.conf`, for Postgres to parse.
//!
//! This command follows the includes, because the files may be on another host, or closed to the
//! user that runs our Postgres. It also rewrites what `pg_hba_file_rules` would show wrongly.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use flint_host::files::if_found;

use super::conf::{DEPTH_MAX, included_from_folder};
use super::files::names_in;
use super::server::Server;

/// Our Postgres may lack these methods, and would look up a RADIUS server's name.
const OUTSIDE_METHODS: [&str; 6] = ["bsd", "gss", "ldap", "pam", "radius", "sspi"];
const KEYWORDS: [&str; 7] =
    ["all", "replication", "samegroup", "samehost", "samenet", "samerole", "sameuser"];

/// Where the source's files can be read.
pub enum Files<'a> {
    Local,
    /// Only those in this base backup are at hand.
    Within(&'a Path),
    Server(&'a Server<'a>),
}

pub struct Line {
    /// The file and the line's number.
    pub place: String,
    /// Each field is a list of words, which still have their quotes.
    fields: Vec<Vec<String>>,
}

impl Files<'_> {
    pub async fn lines(&self, path: &Path) -> anyhow::Result<Vec<Line>> {
        let mut lines = self.lines_at(path, false, 0).await?;
        let folder = self.name(&path.with_file_name(""));
        for Line { place, .. } in &mut lines {
            *place = place.strip_prefix(&folder).unwrap_or(place).into();
        }
        Ok(lines)
    }

    async fn lines_at(
        &self,
        path: &Path,
        is_optional: bool,
        depth: usize,
    ) -> anyhow::Result<Vec<Line>> {
        let name = self.name(path);
        ensure!(depth <= DEPTH_MAX, "{name} is included too deeply");
        let text = self.read(path).await.with_context(|| format!("cannot read {name}"))?;
        ensure!(text.is_some() || is_optional, "{name} is missing");
        let beside = |name: &str| path.with_file_name("").join(name.replace('"', ""));
        let included = async |path: PathBuf, is_optional| {
            Box::pin(self.lines_at(&path, is_optional, depth + 1)).await
        };
        let mut lines = Vec::new();
        for (number, mut fields) in split(&String::from_utf8_lossy(&text.unwrap_or_default())) {
            for field in &mut fields {
                for word in std::mem::take(field) {
                    match word.strip_prefix('@').filter(|file| !file.is_empty()) {
                        Some(file) => {
                            let lines = included(beside(file), false).await?;
                            field.extend(lines.into_iter().flat_map(|it| it.fields).flatten());
                        }
                        None => field.push(word),
                    }
                }
            }
            fields.retain(|field| !field.is_empty());
            match Vec::from_iter(fields.iter().map(|field| &*field[0]))[..] {
                [] => {}
                ["include", file] => lines.extend(included(beside(file), false).await?),
                ["include_if_exists", file] => lines.extend(included(beside(file), true).await?),
                ["include_dir", folder] => {
                    for file in self.list(&beside(folder)).await? {
                        lines.extend(included(file, false).await?);
                    }
                }
                _ => lines.push(Line { place: format!("{name} line {number}"), fields }),
            }
        }
        Ok(lines)
    }

    fn name(&self, path: &Path) -> String {
        match self {
            Files::Within(dir) => path.strip_prefix(dir).unwrap_or(path).display().to_string(),
            _ => path.display().to_string(),
        }
    }

    fn check_reach(&self, path: &Path) -> anyhow::Result<()> {
        let goes_up = path.components().any(|part| part == Component::ParentDir);
        let is_outside = matches!(self, Files::Within(dir) if goes_up || !path.starts_with(dir));
        ensure!(!is_outside, "it is outside the data directory");
        Ok(())
    }

    async fn read(&self, path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
        self.check_reach(path)?;
        match self {
            Files::Server(server) => server.read_file(path).await,
            _ => Ok(if_found(fs::read(path))?),
        }
    }

    async fn list(&self, folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
        self.check_reach(folder)?;
        let names = match self {
            Files::Server(server) => server.list_folder(folder).await?,
            _ => names_in(folder)?,
        };
        Ok(included_from_folder(folder, names))
    }
}

/// Returns the fields of each line, with its number. A backslash at its end continues a line.
fn split(text: &str) -> Vec<(usize, Vec<Vec<String>>)> {
    let (mut all, mut lines) = (Vec::new(), (1..).zip(text.lines()));
    while let Some((number, first)) = lines.next() {
        let (mut whole, mut last) = (String::new(), first);
        while let Some(start) = last.strip_suffix('\\') {
            whole += start;
            last = lines.next().map_or("", |(_, line)| line);
        }
        let (mut fields, mut word) = (Vec::<Vec<String>>::new(), String::new());
        let (mut is_quoted, mut is_list) = (false, false);
        for character in whole.chars().chain(last.chars()).chain(['\n']) {
            is_quoted ^= character == '"';
            if character != '\n' && (is_quoted || !" \t\r,#".contains(character)) {
                word.push(character);
                continue;
            }
            if !word.is_empty() {
                let mut field = fields.pop_if(|_| is_list).unwrap_or_default();
                field.push(std::mem::take(&mut word));
                fields.push(field);
                is_list = character == ',';
            }
            if character == '#' {
                break;
            }
        }
        all.push((number, fields));
    }
    all
}

impl Line {
    pub fn is_local(&self) -> bool {
        self.fields[0][0].replace('"', "") == "local"
    }

    /// The line without its options, which can have passwords.
    pub fn text(&self) -> String {
        let fields = self.fields.iter().take_while(|field| !field[0].contains('='));
        fields.map(|field| field.join(",")).collect::<Vec<_>>().join(" ")
    }

    /// A line that lets the same logins in with a password, for version 18's parser.
    pub fn for_parser(&self, major: u32) -> String {
        let mut fields = Vec::new();
        for (index, field) in self.fields.iter().enumerate() {
            if matches!(index, 4 | 5) && OUTSIDE_METHODS.contains(&&*field[0].replace('"', "")) {
                fields.push("ident".into());
                break;
            }
            let word = |word: &String| {
                // The view drops the quotes that make a keyword a name. Regular expressions came in 16.
                let name = word.replace('"', "");
                let is_special = KEYWORDS.contains(&&*name) || name.starts_with('+');
                match word.starts_with('"') && is_special || major < 16 && name.starts_with('/') {
                    true if matches!(index, 1..=3) => exact_pattern(&name),
                    _ => word.clone(),
                }
            };
            fields.push(field.iter().map(word).collect::<Vec<_>>().join(","));
        }
        // With the space, a backslash at the end does not join two lines.
        fields.join(" ") + " \n"
    }
}

fn exact_pattern(name: &str) -> String {
    let escape = |it: char| if it.is_ascii_punctuation() { format!("\\{it}") } else { it.into() };
    format!("\"/^{}$\"", name.chars().map(escape).collect::<String>())
}
