//! The login with which the controller follows a primary, from a URL and libpq's variables.

use std::collections::HashMap;

use anyhow::{Context, bail, ensure};
use flint_control::upstream::{Login, Tls};
use percent_encoding::percent_decode_str;
use url::Url;

const PARAMETERS: [&str; 7] =
    ["host", "port", "user", "password", "dbname", "sslmode", "sslrootcert"];
/// These make no difference to whom the controller reaches, or how safely.
const IGNORED: [&str; 2] = ["application_name", "connect_timeout"];

/// `variable` looks in the environment, and `read_authorities` reads a file of certificates.
pub fn parse(
    text: &str,
    variable: impl Fn(&str) -> Option<String>,
    read_authorities: impl FnOnce(&str) -> anyhow::Result<String>,
) -> anyhow::Result<Login> {
    let url = Url::parse(text).context("--follow needs the URL of one running primary")?;
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (port, database) = (url.port().map(|it| it.to_string()), url.path().strip_prefix('/'));
    let parts = [url.host_str(), port.as_deref(), Some(url.username()), url.password(), database];
    let parts = PARAMETERS.into_iter().zip(parts);
    let mut given =
        HashMap::<_, _>::from_iter(parts.filter_map(|(name, it)| Some((name, decode(it?)))));
    for (name, value) in
        url.query().unwrap_or_default().split('&').filter_map(|it| it.split_once('='))
    {
        let is_known = PARAMETERS.contains(&name) || IGNORED.contains(&name);
        ensure!(
            is_known,
            "--follow cannot use \"{name}\" in the URL, only {}",
            PARAMETERS.join(", ")
        );
        given.insert(name, decode(value));
    }
    let get = |name: &str| {
        let in_environment = if name == "dbname" { "database" } else { name }.to_uppercase();
        let value = given.get(name).filter(|it| !it.is_empty()).cloned();
        value.or_else(|| variable(&format!("PG{in_environment}")))
    };

    let host = get("host").filter(|it| !it.starts_with(['/', '@']) && !it.contains(','));
    let host =
        host.context("--follow needs one host name or IP address that the controller can reach")?;
    let user = get("user").context("--follow needs a role in the URL")?;
    let tls = match (get("sslmode").as_deref().unwrap_or("prefer"), get("sslrootcert")) {
        ("disable", _) => Tls::Disable,
        ("allow" | "prefer", _) => Tls::Prefer,
        ("require", None) => Tls::Require,
        ("require" | "verify-ca" | "verify-full", Some(file)) => {
            Tls::Verify(read_authorities(&file)?)
        }
        ("verify-ca" | "verify-full", None) => bail!("name the authority's file with sslrootcert"),
        (other, _) => bail!("{other:?} is not an sslmode"),
    };
    let address = format!("{host}:{}", get("port").as_deref().unwrap_or("5432"));
    let database = get("dbname").unwrap_or_else(|| "postgres".into());
    Ok(Login { address, user, password: get("password"), database, tls })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(url: &str) -> anyhow::Result<Login> {
        let variable = |name: &str| (name == "PGSSLMODE").then(|| "require".into());
        parse(url, variable, |file| Ok(format!("from {file}")))
    }

    #[test]
    fn a_url_and_the_environment_mean_what_they_do_to_libpq() {
        let it = login("postgres://a%40b:p+%2F@[::1]/shop?port=6&connect_timeout=3").unwrap();
        assert_eq!([&it.address, &it.user, &it.database], ["[::1]:6", "a@b", "shop"]);
        assert_eq!((it.password.as_deref(), it.tls), (Some("p+/"), Tls::Require));
        let it = login("postgresql://u@h?sslmode=verify-full&sslrootcert=/c+a").unwrap();
        assert_eq!((&*it.address, it.tls), ("h:5432", Tls::Verify("from /c+a".into())));
    }

    #[test]
    fn what_the_controller_cannot_do_is_refused() {
        for (url, cause) in [
            ("/var/lib/postgresql", "one running primary"),
            ("postgresql://u@a,b", "one host"),
            ("postgresql://u@%2Frun", "one host"),
            ("postgresql://u@h?sslcert=c", "sslcert"),
            ("postgresql://u@h?sslmode=verify-full", "sslrootcert"),
        ] {
            assert!(login(url).map(drop).unwrap_err().to_string().contains(cause), "{url}");
        }
    }
}
