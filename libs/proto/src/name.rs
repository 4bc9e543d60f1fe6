//! Names, which people choose.

use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const NAME_BYTES_MAX: usize = 63;

/// The name of a tenant, endpoint, node or token. It needs no quoting in a path or a URL.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema, Display,
)]
#[serde(try_from = "String")]
#[schema(pattern = "^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$", examples("default"))]
pub struct Name(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a valid name: use 1 to {NAME_BYTES_MAX} ASCII letters, digits, hyphens and \
     underscores, starting with a letter or a digit"
)]
pub struct ParseNameError(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = ParseNameError;

    fn try_from(text: String) -> Result<Name, ParseNameError> {
        let valid = text.len() <= NAME_BYTES_MAX
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if valid { Ok(Name(text)) } else { Err(ParseNameError(text)) }
    }
}

impl FromStr for Name {
    type Err = ParseNameError;

    fn from_str(text: &str) -> Result<Name, ParseNameError> {
        text.to_owned().try_into()
    }
}
