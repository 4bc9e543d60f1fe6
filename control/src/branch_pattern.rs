//! The pattern that limits a token to some of its tenant's branches.

use std::str::FromStr;

use derive_more::Display;
use flint_proto::agent_api::Name;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const BYTES_MAX: usize = 63;

/// A branch's whole name, in which `*` stands for any characters and `?` for one.
#[derive(Debug, Display, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(examples("ci-*"))]
pub struct BranchPattern(String);

impl BranchPattern {
    /// SQLite's `GLOB` gives this text the same meaning as [`BranchPattern::matches`] does.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, name: &Name) -> bool {
        glob::Pattern::new(&self.0).is_ok_and(|pattern| pattern.matches(name.as_str()))
    }
}

impl TryFrom<String> for BranchPattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<BranchPattern> {
        let is_plain = text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_*?".contains(&it));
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
        for text in ["", "ci-.*", "a,b", "[ab]", "ci-%", "a**"] {
            assert!(text.parse::<BranchPattern>().is_err(), "{text}");
        }
    }
}
