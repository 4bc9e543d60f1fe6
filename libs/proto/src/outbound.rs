//! Where a sandboxed compute may connect to. This module does no I/O.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const DNS_PORT: u16 = 53;
/// Where some clouds serve an instance's credentials over IPv6, outside the link-local range.
const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

/// A host name, an address or a network, with an optional port: `db.example.com:5432`,
/// `10.0.0.0/8` or `[2001:db8::/32]:5432`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct OutboundRule {
    pub target: Target,
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Network(IpNet),
    Name(String),
}

/// No rule opens these addresses, because clouds serve an instance's credentials at them.
pub fn is_closed(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address == METADATA_V6,
    }
}

/// Linux connects the unspecified address to the host itself.
fn is_this_host(address: IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified()
}

impl OutboundRule {
    /// Whether the rule allows a connection to `peer`. `resolve` gives the addresses of a name.
    /// A wide network such as `0.0.0.0/0` does not open the host's loopback addresses.
    pub fn allows(&self, peer: SocketAddr, resolve: impl FnOnce(&str) -> Vec<IpAddr>) -> bool {
        let address = peer.ip().to_canonical();
        let matches = || match &self.target {
            Target::Network(network) if is_this_host(address) => {
                network.contains(&address) && is_this_host(network.broadcast())
            }
            Target::Network(network) => network.contains(&address),
            Target::Name(name) => resolve(name).contains(&address),
        };
        !is_closed(address) && self.port.is_none_or(|port| port == peer.port()) && matches()
    }
}

/// What the agent tells the guard of one sandbox.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NetworkPolicy {
    /// The only address that the compute may listen on.
    pub listen: Option<SocketAddr>,
    rules: Vec<OutboundRule>,
    name_servers: Vec<IpAddr>,
}

impl NetworkPolicy {
    /// A compute reaches itself, the ports of storage that it needs, and what is `allowed`. It
    /// reaches the host's name servers only if it may have a name to look up.
    pub fn new(
        listen: SocketAddr,
        storage: &[SocketAddr],
        allowed: Vec<OutboundRule>,
        resolv_conf: &str,
    ) -> NetworkPolicy {
        let own_ip =
            if listen.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { listen.ip() };
        let needed = storage.iter().copied().chain([SocketAddr::new(own_ip, listen.port())]);
        let needed = needed.filter_map(|it| it.to_string().parse().ok());
        let has_names = !allowed.is_empty();
        let lines = resolv_conf.lines().filter_map(|line| line.strip_prefix("nameserver"));
        let name_servers = lines.filter_map(|it| it.split_whitespace().next()?.parse().ok());
        NetworkPolicy {
            listen: Some(listen),
            rules: needed.chain(allowed).collect(),
            name_servers: name_servers.filter(|_| has_names).collect(),
        }
    }

    pub fn is_name_server(&self, peer: SocketAddr) -> bool {
        peer.port() == DNS_PORT && self.name_servers.contains(&peer.ip())
    }

    /// Whether a rule for a network allows the connection.
    pub fn opens(&self, peer: SocketAddr) -> bool {
        self.rules.iter().any(|rule| rule.allows(peer, |_| Vec::new()))
    }

    /// The rules that allow the connection if their name has that address.
    pub fn names_for(&self, peer: SocketAddr) -> impl Iterator<Item = &OutboundRule> {
        self.rules.iter().filter(move |rule| rule.allows(peer, |_| vec![peer.ip().to_canonical()]))
    }
}

impl FromStr for OutboundRule {
    type Err = String;

    fn from_str(text: &str) -> Result<OutboundRule, String> {
        let wrong = || {
            format!(
                "{text:?} is not a destination; write it like db.example.com:5432 or 10.0.0.0/8"
            )
        };
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, Some(port.parse().ok().filter(|port| *port != 0).ok_or_else(wrong)?))
            }
            _ => (text, None),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let is_name = host.len() <= 253
            && host.bytes().any(|byte| byte.is_ascii_alphabetic())
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        let target = match host.parse().or_else(|_| host.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) if is_closed(network.network()) && is_closed(network.broadcast()) => {
                return Err(format!("{text} cannot be allowed: link-local addresses are closed"));
            }
            Ok(network) => Target::Network(network.trunc()),
            Err(_) if is_name => Target::Name(host.to_ascii_lowercase()),
            Err(_) => return Err(wrong()),
        };
        Ok(OutboundRule { target, port })
    }
}

impl fmt::Display for OutboundRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Network(IpNet::V6(network)) => write!(f, "[{network}]"),
            Target::Network(network) => write!(f, "{network}"),
            Target::Name(name) => f.write_str(name),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for OutboundRule {
    type Error = String;

    fn try_from(text: String) -> Result<OutboundRule, String> {
        text.parse()
    }
}

impl From<OutboundRule> for String {
    fn from(rule: OutboundRule) -> String {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, peer: &str) -> bool {
        let rule: OutboundRule = rule.parse().unwrap();
        assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
        let addresses = ["10.1.1.1", "169.254.7.7"].map(|it| it.parse().unwrap());
        rule.allows(peer.parse().unwrap(), |_| addresses.to_vec())
    }

    #[test]
    fn a_rule_opens_what_it_names() {
        assert!(allows("10.0.0.0/8", "10.2.3.4:1") && allows(" 10.2.3.4/8:1 ", "10.9.9.9:1"));
        assert!(allows("10.0.0.0/8", "[::ffff:10.2.3.4]:1") && allows("DB.test:5", "10.1.1.1:5"));
        assert!(allows("[fd00::/8]:5", "[fd00::1]:5") && allows("fd00::1", "[fd00::1]:9"));
        assert!(allows("127.0.0.1", "127.0.0.1:5") && allows("::1", "[::1]:5"));
        assert!(!allows("10.0.0.0/8:2", "10.2.3.4:1") && !allows("db.test", "10.1.1.2:5"));
    }

    #[test]
    fn a_wide_rule_opens_neither_this_host_nor_link_local_addresses() {
        for peer in ["127.0.0.1:5", "0.0.0.0:5", "169.254.7.7:5", "[::ffff:169.254.7.7]:5"] {
            assert!(!allows("0.0.0.0/0", peer), "{peer}");
        }
        for peer in ["[::1]:5", "[::]:5", "[fe80::1]:5", "[fd00:ec2::254]:5"] {
            assert!(!allows("::/0", peer), "{peer}");
        }
        assert!(!allows("db.test", "169.254.7.7:5"));
    }

    #[test]
    fn bad_rules_are_refused() {
        for text in ["", "10.0.0", "10.0.0.0/33", "db:0", "db:x", "a b", "169.254.0.0/16"] {
            assert!(text.parse::<OutboundRule>().is_err(), "{text}");
        }
    }
}
