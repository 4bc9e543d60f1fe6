//! `flint audit`

use axum::http::StatusCode;
use flint_control::api::{AuditEntry, FIRST_TENANT};
use flint_proto::agent_api::Name;

use crate::client::Api;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many of the latest entries to show
    #[arg(long, value_name = "COUNT", default_value_t = 100)]
    last: usize,
}

pub async fn run(
    api: &Api,
    tenant: Option<Name>,
    Arguments { last }: Arguments,
) -> anyhow::Result<()> {
    let mut entries = match &tenant {
        Some(tenant) => api.tenant(tenant).audit(last).await?,
        None => match api.audit(last).await {
            // A tenant's token may see only that tenant's part.
            Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => {
                api.tenant(&FIRST_TENANT.parse()?).audit(last).await?
            }
            entries => entries?,
        },
    };
    entries.reverse();
    let row = |it: &AuditEntry| {
        let status = it.status.and_then(|status| StatusCode::from_u16(status).ok());
        [
            it.time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
            it.token.as_ref().map_or("(token file)".into(), Name::to_string),
            output::or_dash(it.tenant.as_ref()),
            format!("{} {}", it.method, it.path),
            output::or_dash(status),
        ]
    };
    let header = ["TIME", "TOKEN", "TENANT", "REQUEST", "OUTCOME"];
    output::show(&entries, |all| output::table(header, all.iter().map(row)))
}
