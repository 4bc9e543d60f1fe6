//! Who may log in from where.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const HOST_RULES_MAX: usize = 256;
const IDENTIFIER_BYTES_MAX: usize = 63;

/// The first rule that matches a login decides, and one that none matches is refused.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HostRule {
    /// The database that the rule matches. If it is left out, any matches.
    pub database: Option<String>,
    /// The role that the rule matches. If it is left out, any matches.
    pub user: Option<String>,
    /// The network that the rule matches, such as `10.0.0.0/8`. If it is left out, any matches.
    pub address: Option<String>,
    /// Match only where the endpoints use TLS, or only where they do not. If it is left out, both match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<bool>,
    /// Refuse the login, in place of asking for its password
    pub reject: bool,
}

impl HostRule {
    /// The rule as a line of `pg_hba.conf`, from the database column on.
    pub fn line(&self) -> Result<String, String> {
        let (database, user) = (quoted(&self.database)?, quoted(&self.user)?);
        let address = self.address.as_deref().map_or(Ok("all".into()), network)?;
        // The method md5 uses SCRAM, except for an imported role that has only an MD5 password.
        Ok(format!("{database} {user} {address} {}", if self.reject { "reject" } else { "md5" }))
    }
}

/// Writes the rule as `--host-rule` takes it.
impl fmt::Display for HostRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts =
            [("database", &self.database), ("user", &self.user), ("address", &self.address)];
        let parts = parts.iter().filter_map(|(name, it)| Some(format!("{name}={}", it.as_ref()?)));
        let tls = self.tls.map(|tls| if tls { "tls" } else { "no-tls" });
        let flags = tls.into_iter().chain(self.reject.then_some("reject")).map(str::to_owned);
        let words = parts.chain(flags).collect::<Vec<_>>().join(",");
        out.write_str(if words.is_empty() { "all" } else { &words })
    }
}

/// Even in quotes, Postgres takes a name that begins with a slash for a regular expression.
fn quoted(name: &Option<String>) -> Result<String, String> {
    let Some(name) = name else { return Ok("all".into()) };
    let is_plain = (1..=IDENTIFIER_BYTES_MAX).contains(&name.len())
        && !name.starts_with('/')
        && !name.contains(|it: char| it == '"' || it.is_control());
    is_plain.then(|| format!("\"{name}\"")).ok_or_else(|| {
        format!(
            "a host rule cannot name {name:?}: use 1 to {IDENTIFIER_BYTES_MAX} bytes, with no double \
             quote, control character or leading slash"
        )
    })
}

fn network(text: &str) -> Result<String, String> {
    let parse = || {
        let (address, bits) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let address: IpAddr = address.parse().ok()?;
        let all = if address.is_ipv4() { 32 } else { 128 };
        let bits: u8 = bits.map_or(Ok(all), str::parse).ok()?;
        (bits <= all).then(|| format!("{address}/{bits}"))
    };
    parse().ok_or_else(|| format!("{text:?} is not a network; write it like 10.0.0.0/8"))
}
