//! Who may log in from where.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const HOST_RULES_MAX: usize = 256;
const IDENTIFIER_BYTES_MAX: usize = 63;
const DOMAIN_BYTES_MAX: usize = 253;
const LDAP_NAME_BYTES_MAX: usize = 1024;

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
    /// Check the password by binding to this LDAP server and name, in which `*` is the role:
    /// `ldaps://ldap.example.com/uid=*,ou=people,dc=example,dc=com`
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ldap: Option<String>,
    /// Ask for a Kerberos ticket of the principal that has the role's name in this realm
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gss: Option<String>,
}

impl HostRule {
    /// The rule as a line of `pg_hba.conf`, from the database column on.
    pub fn line(&self) -> Result<String, String> {
        let (database, user) = (quoted(&self.database)?, quoted(&self.user)?);
        let address = self.address.as_deref().map_or(Ok("all".into()), network)?;
        Ok(format!("{database} {user} {address} {}", self.method()?))
    }

    /// Postgres does not start with a line that it refuses, so no option comes here as free text.
    fn method(&self) -> Result<String, String> {
        match (self.reject, &self.ldap, &self.gss) {
            // This method uses SCRAM, except for an imported role that has only an MD5 password.
            (false, None, None) => Ok("md5".into()),
            (true, None, None) => Ok("reject".into()),
            (false, Some(url), None) => ldap_method(url).ok_or_else(|| {
                format!("{url:?} is not like ldaps://HOST[:PORT]/uid=*,dc=example,dc=com")
            }),
            (false, None, Some(realm)) if is_domain(realm) => {
                Ok(format!("gss include_realm=0 krb_realm={realm}"))
            }
            (false, None, Some(realm)) => Err(format!("{realm:?} is not a Kerberos realm")),
            _ => Err("a host rule can have only one of reject, ldap and gss".into()),
        }
    }
}

fn ldap_method(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://").filter(|it| ["ldap", "ldaps"].contains(&it.0))?;
    let (server, name) = rest.split_once('/')?;
    let usual_port = if scheme == "ldaps" { "636" } else { "389" };
    let (host, port) = server.split_once(':').unwrap_or((server, usual_port));
    let (port, (prefix, suffix)) = (port.parse::<NonZeroU16>().ok()?, name.split_once('*')?);
    (is_domain(host) && name.len() <= LDAP_NAME_BYTES_MAX && can_be_quoted(name)).then(|| {
        format!(
            "ldap ldapscheme={scheme} ldapserver={host} ldapport={port} ldapprefix=\"{prefix}\" \
             ldapsuffix=\"{suffix}\""
        )
    })
}

fn is_domain(name: &str) -> bool {
    (1..=DOMAIN_BYTES_MAX).contains(&name.len())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
}

fn can_be_quoted(text: &str) -> bool {
    !text.contains(|it: char| it == '"' || it.is_control())
}

/// Writes the rule as `--host-rule` takes it.
impl fmt::Display for HostRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts =
            [("database", &self.database), ("user", &self.user), ("address", &self.address)];
        let parts = parts.iter().filter_map(|(name, it)| Some(format!("{name}={}", it.as_ref()?)));
        let tls = self.tls.map(|tls| if tls { "tls" } else { "no-tls" });
        let flags = tls.into_iter().chain(self.reject.then_some("reject")).map(str::to_owned);
        let methods = [("gss", &self.gss), ("ldap", &self.ldap)];
        let method = methods.iter().find_map(|(name, it)| Some(format!("{name}={}", it.as_ref()?)));
        let words = parts.chain(flags).chain(method).collect::<Vec<_>>().join(",");
        out.write_str(if words.is_empty() { "all" } else { &words })
    }
}

/// Even in quotes, Postgres takes a name that begins with a slash for a regular expression.
fn quoted(name: &Option<String>) -> Result<String, String> {
    let Some(name) = name else { return Ok("all".into()) };
    let is_plain = (1..=IDENTIFIER_BYTES_MAX).contains(&name.len())
        && !name.starts_with('/')
        && can_be_quoted(name);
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
