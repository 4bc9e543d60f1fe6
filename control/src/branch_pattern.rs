//! The pattern that limits a token to some of its tenant's branches.

use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::branch_name::{BYTES_MAX, BranchName, is_allowed};

/// A branch's whole name, in which `*` stands for any characters, slashes too, and `?` for one.
#[derive(Debug, Display, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(examples("ci-*"))]
pub struct BranchPattern(String);

impl BranchPattern {
    /// SQLite's `GLOB` gives this text the same meaning as [`BranchPattern::matches`] does.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, name: &BranchName) -> bool {
        glob::Pattern::new(&self.0).is_ok_and(|pattern| pattern.matches(name.as_str()))
    }
}

impl TryFrom<String> for BranchPattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<BranchPattern> {
        let is_plain = text.chars().all(|it| is_allowed(it) || "*?".contains(it));
        anyhow::ensure!(
            is_plain && (1..=BYTES_MAX).contains(&text.len()) && !text.contains("**"),
            "{text:?} is not a pattern; write a branch's name with * for any characters and ? for \
             one, like ci-*"
        );
        Ok(BranchPattern(text))
    }
}

impl FromStr for BranchPattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<BranchPattern> {
        text.to_owned().try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        let matches = |pattern: &str, name: &str| {
            pattern.parse::<BranchPattern>().unwrap().matches(&name.parse().unwrap())
        };
        assert!(matches("ci-*", "ci-7") && matches("ci-*", "ci-") && matches("*-pr-?", "a-pr-1"));
        assert!(!matches("ci-*", "my-ci-7") && !matches("ci", "ci-7") && !matches("ci-*", "CI-7"));
        assert!(matches("pr/*", "pr/7/a.b") && matches("?]", "é]") && !matches("v1.*", "v1-2"));
        for text in ["", "a b", "[ab]", "a\\b", "a**"] {
            assert!(text.parse::<BranchPattern>().is_err(), "{text}");
        }
    }
}
