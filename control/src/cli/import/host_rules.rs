//! Turning the source's `pg_hba.conf` into host rules that admit no login which the source refused.
//!
//! The first rule that matches decides. So where a line cannot be kept exactly, a rule that admits
//! is made narrower or left out, and a rule that refuses is made wider.

use std::net::IpAddr;

use flint_proto::agent_api::{HostRule, Name, Settings};
use flint_proto::host_rule::HOST_RULES_MAX;
use serde::Deserialize;

use super::hba::Line;
use super::offline::OfflineCluster;

const MD5_ROLES: &str = "select rolname from pg_authid where rolcanlogin and rolpassword ^@ 'md5'";
const LOOPBACK: [&str; 2] = ["127.0.0.1/32", "::1/128"];

/// A row of `host_rules.sql`.
#[derive(Deserialize)]
struct Parsed {
    number: usize,
    /// This is `None` if Postgres cannot parse the line.
    kind: Option<String>,
    address: Option<String>,
    netmask: Option<String>,
    error: Option<String>,
    method: Option<String>,
    needs_certificate: bool,
    is_for_replication: bool,
    is_expanded: bool,
    logins: Vec<(Option<String>, Option<String>)>,
}

/// Returns the rules, and notices for the user. `settings` are all the source's, and the roles and
/// databases are those of `copy`.
pub async fn translate(
    lines: anyhow::Result<Vec<Line>>,
    (major, settings): (u32, &Settings),
    copy: &OfflineCluster,
    tenant: &Name,
) -> anyhow::Result<(Vec<HostRule>, Vec<String>)> {
    let (mut rules, mut notices) = (Vec::new(), Vec::new());
    let lines = lines.unwrap_or_else(|error| {
        notices.push(format!("the source's host rules are unknown: {error:#}"));
        Vec::new()
    });
    copy.write("pg_hba.conf", lines.iter().map(|it| it.for_parser(major)).collect::<String>())?;
    let text = |row: &Vec<u8>| String::from_utf8_lossy(row).into_owned();
    let md5_roles = Vec::from_iter(copy.select(MD5_ROLES).await?.iter().map(text));
    let is_on =
        |it: &String| it.eq_ignore_ascii_case("on") || it.starts_with(['t', 'T', 'y', 'Y', '1']);
    let has_tls = settings.get("ssl").is_some_and(is_on);

    for row in copy.select(include_str!("host_rules.sql")).await? {
        let parsed: Parsed = serde_json::from_str(&text(&row))?;
        let line = &lines[parsed.number - 1];
        let (new, mut remarks) = match line.is_local() {
            true => (Vec::new(), vec!["not kept, because clients reach Flint only by TCP".into()]),
            false => rules_for(&parsed, has_tls, &md5_roles),
        };
        for rule in new {
            if rules.contains(&rule) {
                continue;
            } else if rules.len() == HOST_RULES_MAX {
                remarks.push(format!(
                    "not kept in full, because a tenant has up to {HOST_RULES_MAX} rules"
                ));
                break;
            }
            rules.push(rule);
        }
        if !remarks.is_empty() {
            notices.push(format!("{} ({}): {}", line.place, line.text(), remarks.join("; ")));
        }
    }
    // What no rule matches is refused anyway, but a tenant without rules admits everyone.
    let refusal = HostRule { reject: true, ..HostRule::default() };
    rules.truncate(rules.iter().position(|rule| *rule == refusal).unwrap_or(rules.len()));
    while rules.pop_if(|rule| rule.reject).is_some() {}
    let outcome = match rules.is_empty() {
        true => "the tenant refuses every login.".into(),
        false => {
            let listed: String = rules.iter().map(|rule| format!("\n    {rule}")).collect();
            format!("the tenant refuses every login that these host rules do not admit:{listed}")
        }
    };
    notices.push(format!(
        "{outcome}\n  To replace its rules, run: flint tenant set {tenant} --host-rule RULE...\n  \
         The rule \"all\" lets any role log in from any address with its password."
    ));
    if rules.is_empty() {
        rules.push(refusal);
    }
    Ok((rules, notices))
}

/// Returns the rules for one line, and remarks on how they differ from it.
fn rules_for(line: &Parsed, has_tls: bool, md5_roles: &[String]) -> (Vec<HostRule>, Vec<String>) {
    let refusal = HostRule { reject: true, ..HostRule::default() };
    let tls = match line.kind.as_deref() {
        None => {
            let error = line.error.as_deref().unwrap_or("it cannot be parsed");
            return (vec![refusal], vec![format!("{error}, so no later line admits anyone")]);
        }
        Some("hostssl") if has_tls => Some(true),
        Some("hostnossl") if has_tls => Some(false),
        Some("hostssl") => {
            return (Vec::new(), vec!["not kept, because the source has no TLS".into()]);
        }
        Some("hostgssenc") => {
            return (
                Vec::new(),
                vec!["not kept, because host rules have no GSSAPI encryption".into()],
            );
        }
        Some(_) => None,
    };
    let method = line.method.as_deref().unwrap_or_default();
    let admits =
        ["trust", "password", "md5", "scram-sha-256"].contains(&method) && !line.needs_certificate;
    let address = line.address.as_deref().unwrap_or_default();
    let exact = networks(address, line.netmask.as_deref());
    let wide = exact.clone().unwrap_or(vec![None]);
    let narrow = exact.clone().unwrap_or_default();

    let (mut rules, mut shut_out, mut has_odd_name) = (Vec::new(), Vec::new(), false);
    for (database, user) in &line.logins {
        let rule = |user: &Option<String>, address: &Option<String>, reject: bool| {
            let usable = |name: &Option<String>| name.clone().filter(|it| is_usable(it));
            HostRule {
                database: usable(database),
                user: usable(user),
                address: address.clone(),
                tls,
                reject,
                ..HostRule::default()
            }
        };
        // SCRAM refuses a role that has only an MD5 password, and a host rule would admit it.
        let is_refused = |role: &&String| {
            method == "scram-sha-256" && user.as_ref().is_none_or(|it| it == *role)
        };
        for role in md5_roles.iter().filter(is_refused) {
            rules.extend(wide.iter().map(|address| rule(&Some(role.clone()), address, true)));
            shut_out.push(format!("\"{role}\""));
        }
        let is_named = [database, user].into_iter().flatten().all(|name| is_usable(name));
        has_odd_name |= !is_named;
        match admits {
            true if is_named => rules.extend(narrow.iter().map(|it| rule(user, it, false))),
            true => {}
            false => rules.extend(wide.iter().map(|it| rule(user, it, true))),
        }
    }
    shut_out.sort();
    shut_out.dedup();

    let instead = if admits { "is not kept" } else { "now stands for any" };
    let has_logins = !line.logins.is_empty();
    let remarks = [
        (
            line.is_for_replication,
            "physical replication is not kept, because it uses the --wal URL".into(),
        ),
        (line.is_expanded, "kept for the roles and databases that it matches today".into()),
        (has_logins && method == "trust" && admits, "now asks for a password".into()),
        (
            has_logins && !admits && method != "reject",
            "now refuses, because Flint checks only passwords".into(),
        ),
        (has_logins && admits && tls == Some(true), "admits only if Flint has TLS".into()),
        (has_logins && admits && tls == Some(false), "admits only if Flint has no TLS".into()),
        (has_logins && exact.is_none(), format!("{address} is not a network, and {instead}")),
        (has_odd_name, format!("a name that no host rule can have {instead}")),
        (
            !shut_out.is_empty(),
            format!("still refuses {}, whose password is MD5", shut_out.join(", ")),
        ),
    ];
    (rules, remarks.into_iter().filter_map(|(applies, remark)| applies.then_some(remark)).collect())
}

/// A name that is not UTF-8 has got replacement characters.
fn is_usable(name: &str) -> bool {
    let rule = HostRule { user: Some(name.into()), ..HostRule::default() };
    rule.line().is_ok() && !name.contains(char::REPLACEMENT_CHARACTER)
}

/// Returns `None` for a host's name, a mask with gaps, and the source's own addresses.
fn networks(address: &str, netmask: Option<&str>) -> Option<Vec<Option<String>>> {
    let mask = match (address, netmask) {
        ("all", None) => return Some(vec![None]),
        ("localhost", None) => return Some(LOOPBACK.map(|it| Some(it.into())).into()),
        (_, netmask) => match netmask?.parse().ok()? {
            IpAddr::V4(mask) => u128::from(mask.to_bits()) << 96,
            IpAddr::V6(mask) => mask.to_bits(),
        },
    };
    let (address, bits) = (address.parse::<IpAddr>().ok()?, mask.leading_ones());
    (mask.count_ones() == bits).then(|| vec![Some(format!("{address}/{bits}"))])
}
