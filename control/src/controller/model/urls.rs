//! A branch's URL, in the forms that clients take.

use flint_control::logins::{UrlFormat, UrlQuery};
use flint_proto::router_api::{Destination, OPTION};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::rows::SUPERUSER;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Where clients find the routers.
pub struct Front {
    pub address: String,
    pub sslmode: Option<String>,
}

pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Quotes a value only if a shell would need that, because not every reader of such lines unquotes.
fn for_shell(text: &str) -> String {
    match text.chars().all(|it| it.is_ascii_alphanumeric() || "-._/=:".contains(it)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

impl Front {
    /// The branch is named in `options`. Every driver passes that on, and psql keeps it at `\c`.
    pub fn url(&self, to: &Destination, query: &UrlQuery, password: Option<&str>) -> String {
        let [role, database] =
            [&query.role, &query.database].map(|it| it.as_deref().unwrap_or(SUPERUSER));
        let fresh = if query.fresh { " -cflint.fresh_reads=on" } else { "" };
        let (address, options) = (&self.address, format!("-c{OPTION}={to}{fresh}"));
        let authority = query.sslrootcert.as_deref().filter(|_| self.sslmode.is_some());
        let login = [("user", Some(role)), ("password", password)];
        let rest = [
            ("options", Some(&*options)),
            ("sslmode", self.sslmode.as_deref()),
            ("sslrootcert", authority),
        ];
        let join = |all: &[(&str, Option<&str>)], pair: fn(&str, &str) -> String, separator| {
            Vec::from_iter(all.iter().filter_map(|(name, value)| Some(pair(name, (*value)?))))
                .join(separator)
        };
        let parameters = |all| join(all, |name, value| format!("{name}={}", escape(value)), "&");
        match query.format {
            UrlFormat::Uri => {
                let login = join(&login, |_, value| escape(value), ":");
                format!("postgresql://{login}@{address}/{}?{}", escape(database), parameters(&rest))
            }
            UrlFormat::Jdbc => {
                let (login, rest) = (parameters(&login), parameters(&rest));
                format!("jdbc:postgresql://{address}/{}?{login}&{rest}", escape(database))
            }
            UrlFormat::Env => {
                let (host, port) = address.rsplit_once(':').unzip();
                let host = host.map(|it| it.trim_matches(['[', ']']));
                let place = [("host", host), ("port", port), ("database", Some(database))];
                let line = |name: &str, value: &str| {
                    format!("PG{}={}", name.to_uppercase(), for_shell(value))
                };
                join(&[&place[..], &login, &rest].concat(), line, "\n")
            }
        }
    }
}
