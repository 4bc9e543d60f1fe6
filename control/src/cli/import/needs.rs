//! The locales and libraries that the cluster needs, and whether the compute hosts have them.

use std::collections::BTreeSet;

use anyhow::ensure;
use flint_host::PgInstall;
use flint_proto::host_needs::NeedKind::{IcuLocale, LibcLocale, Library};
use flint_proto::host_needs::{HostCheck, Need, Needs, Unmet};

use crate::client::Api;
use crate::output::progress;

pub const LOCALE_ADVICE: &str = "Install the locale on the machine that runs the import and on \
    every compute host. On Debian, the package locales-all has the ordinary ones, and localedef \
    builds others.";
const ICU_ADVICE: &str = "ICU would sort that language by other rules than the source's did. \
    Change to a locale that it knows, or move the data with pg_dump.";
const LIBRARY_ADVICE: &str = "Install the extension, with what it depends on, on every \
    compute host. If it is not in Debian's folders, give the agents --dynamic-library-path.";

/// The locales and libraries that the settings and the databases have been found to need.
#[derive(Default)]
pub struct Inventory {
    needs: BTreeSet<Need>,
    /// ICU locales that this machine sorts exactly as the source did.
    sorted_alike: BTreeSet<Need>,
}

impl Inventory {
    /// Notes what a setting or a row of `needs.sql` needs. `name` is the setting or the kind of
    /// row.
    pub fn add(&mut self, name: &str, value: &str) {
        let plugin = |library: &String| match library.contains('/') {
            true => library.clone(),
            false => format!("$libdir/plugins/{library}"),
        };
        let (kind, names) = match name {
            "libc" | "lc_monetary" | "lc_numeric" | "lc_time" => (LibcLocale, vec![value.into()]),
            "icu" | "icu_alike" => (IcuLocale, vec![value.into()]),
            "library" => (Library, vec![value.into()]),
            "shared_preload_libraries" | "session_preload_libraries" => {
                (Library, split_list(value))
            }
            "local_preload_libraries" => (Library, split_list(value).iter().map(plugin).collect()),
            _ => return,
        };
        let found = if name == "icu_alike" { &mut self.sorted_alike } else { &mut self.needs };
        found.extend(names.into_iter().map(|name| Need { kind, name }));
    }

    pub async fn check_hosts(self, api: &Api, postgres: &PgInstall) -> anyhow::Result<()> {
        // If ICU knows a language neither here nor on the source, the hosts need not know it
        // either.
        let Inventory { mut needs, mut sorted_alike } = self;
        let alike = Needs { needs: sorted_alike.clone() };
        for unknown in flint_host::unmet_needs(postgres, alike).await? {
            sorted_alike.remove(&unknown.need);
        }
        needs.append(&mut sorted_alike);

        progress("checking that the compute hosts have its locales and libraries");
        let hosts = api.check_hosts(&Needs { needs }).await?;
        let complaints = complaints(&hosts);
        ensure!(complaints.is_empty(), "{}", complaints.join("\n"));
        for HostCheck { agent, error, .. } in &hosts {
            if let Some(error) = error {
                progress(format_args!("compute host \"{agent}\" could not be checked: {error}"));
            }
        }
        // One host that is away must not stop imports.
        let one_answered = hosts.iter().any(|host| host.error.is_none());
        ensure!(hosts.is_empty() || one_answered, "no compute host could be checked");
        Ok(())
    }
}

/// Returns a line for each thing that a host lacks, and then advice for each kind of thing.
fn complaints(hosts: &[HostCheck]) -> Vec<String> {
    let (mut lines, mut kinds) = (Vec::new(), BTreeSet::new());
    for HostCheck { agent, unmet, .. } in hosts {
        for Unmet { need, cause } in unmet {
            kinds.insert(need.kind);
            lines.push(match cause {
                Some(cause) => format!("compute host \"{agent}\" cannot load {need}: {cause}"),
                None => format!("compute host \"{agent}\" lacks {need}"),
            });
        }
    }
    lines.extend(kinds.into_iter().map(|kind| match kind {
        LibcLocale => LOCALE_ADVICE.to_owned(),
        IcuLocale => ICU_ADVICE.to_owned(),
        Library => LIBRARY_ADVICE.to_owned(),
    }));
    lines
}

/// Returns the names in a setting's list, each of which may be in double quotes.
fn split_list(list: &str) -> Vec<String> {
    let mut is_quoted = false;
    let items = list.split(|character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    });
    let unquote = |item: &str| match item.strip_prefix('"').and_then(|it| it.strip_suffix('"')) {
        Some(inner) => inner.replace("\"\"", "\""),
        None => item.to_owned(),
    };
    items.map(str::trim).map(unquote).filter(|name| !name.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_of_libraries_are_split_as_postgres_splits_them() {
        assert_eq!(split_list(r#" a, "$libdir/b,""c""" ,d"#), ["a", r#"$libdir/b,"c""#, "d"]);
        assert!(split_list("").is_empty() && split_list(r#""""#).is_empty());
    }
}
