//! The names of branches.
//!
//! Such a name is not safe in a file's path, so it stays in the controller and in the command.
//! Storage, agents and routers know a branch only by its id.

use std::str::FromStr;

use derive_more::Display;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const BYTES_MAX: usize = 200;

/// A branch's name, as git takes one. In a path it is percent-encoded, as in `feature%2Flogin-fix`.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema, Display,
)]
#[serde(try_from = "String")]
#[schema(pattern = r"^[^\x00-\x20\x7F~^:?*\[\\]{1,200}$", examples("main", "feature/login-fix"))]
pub struct BranchName(String);

/// Git also takes the spaces and control characters outside ASCII, which would garble a log.
pub(crate) fn is_allowed(character: char) -> bool {
    !character.is_control() && !character.is_whitespace() && !r"~^:?*[\".contains(character)
}

/// The rule of `git check-ref-format --branch` that the text breaks.
fn broken_rule(text: &str) -> Option<&'static str> {
    let is_bad = |part: &str| part.is_empty() || part.starts_with('.') || part.ends_with(".lock");
    if !(1..=BYTES_MAX).contains(&text.len()) {
        Some("has 1 to 200 bytes")
    } else if !text.chars().all(is_allowed) {
        Some(r"has no space, no control character, and none of ~ ^ : ? * [ \")
    } else if text.contains("..") || text.contains("@{") || text == "@" {
        Some("has neither .. nor @{ in it, and is not @")
    } else if text.starts_with('-') || text.ends_with('.') {
        Some("neither starts with a hyphen nor ends with a dot")
    } else if text.split('/').any(is_bad) {
        Some("has no part between slashes that is empty, starts with a dot or ends with .lock")
    } else {
        None
    }
}

impl BranchName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name as one segment of a URL's path.
    pub fn in_path(&self) -> String {
        const ESCAPED: &percent_encoding::AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
        utf8_percent_encode(&self.0, ESCAPED).to_string()
    }
}

impl TryFrom<String> for BranchName {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<BranchName> {
        match broken_rule(&text) {
            Some(rule) => anyhow::bail!("{text:?} is not a valid name: a branch's name {rule}"),
            None => Ok(BranchName(text)),
        }
    }
}

impl FromStr for BranchName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<BranchName> {
        text.to_owned().try_into()
    }
}
