//! The rows of tokens.

use anyhow::Result;
use flint_control::api::ApiToken;
use flint_proto::agent_api::Name;
use flint_service::{ApiError, ApiResult};
use rusqlite::{Row, params};

use super::{Store, Window, optional, parsed};

fn token(row: &Row) -> Result<ApiToken> {
    let (name, tenant) = (parsed(row, 0)?, optional(row, 1)?);
    Ok(ApiToken { name, tenant, branches: optional(row, 3)?, read_only: row.get(4)?, secret: None })
}

impl Store {
    pub fn tokens(&self, Window { after, count, .. }: Window) -> Result<Vec<ApiToken>> {
        let query = "SELECT * FROM tokens WHERE name > ? ORDER BY name LIMIT ?";
        self.select(query, params![after, count], token)
    }

    pub fn token_with(&self, hash: &[u8]) -> Result<Option<ApiToken>> {
        Ok(self.select("SELECT * FROM tokens WHERE hash = ?", [hash], token)?.pop())
    }

    /// Returns false if a token with another scope has the name.
    pub fn save_token(&self, token: &ApiToken, hash: &[u8]) -> Result<bool> {
        let statement =
            "INSERT INTO tokens VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (name) DO UPDATE
                         SET hash = ?3 WHERE (tenant, branches, read_only) IS (?2, ?4, ?5)";
        let values = params![
            token.name.as_str(),
            token.tenant.as_ref().map(Name::as_str),
            hash,
            token.branches.as_ref().map(|pattern| pattern.as_str()),
            token.read_only,
        ];
        self.changes_a_row(statement, values)
    }

    pub fn remove_token(&self, name: &Name) -> ApiResult<()> {
        let existed = self.changes_a_row("DELETE FROM tokens WHERE name = ?", [name.as_str()])?;
        existed.then_some(()).ok_or(ApiError::not_found(format!("there is no token \"{name}\"")))
    }
}
