//! `flint audit` and `flint events`

use axum::http::StatusCode;
use flint_client::ClientError;
use flint_control::api::{AuditEntry, FIRST_TENANT};
use flint_control::events::Event;
use flint_proto::agent_api::Name;

use crate::client::{Api, TenantApi};
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many of the latest entries to show
    #[arg(long, value_name = "COUNT", default_value_t = 100)]
    last: usize,
}

/// Gets the list of the tenant, or else of every tenant, and puts its oldest item first.
async fn fetch<T>(
    api: &Api,
    tenant: Option<Name>,
    of_all: impl Future<Output = Result<Vec<T>, ClientError>>,
    of_one: impl AsyncFnOnce(TenantApi) -> Result<Vec<T>, ClientError>,
) -> anyhow::Result<Vec<T>> {
    let mut items = match &tenant {
        Some(tenant) => of_one(api.tenant(tenant)).await?,
        None => match of_all.await {
            // A tenant's token may see only that tenant's part.
            Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => {
                of_one(api.tenant(&FIRST_TENANT.parse()?)).await?
            }
            items => items?,
        },
    };
    items.reverse();
    Ok(items)
}

pub async fn events(
    api: &Api,
    tenant: Option<Name>,
    Arguments { last }: Arguments,
) -> anyhow::Result<()> {
    let events = fetch(api, tenant, api.events(last), async |it| it.events(last).await).await?;
    let row = |it: &Event| {
        [
            it.time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true),
            output::or_dash(it.tenant.as_ref()),
            output::or_dash(it.branch.as_ref()),
            it.kind.to_string(),
            it.message.clone(),
        ]
    };
    let header = ["TIME", "TENANT", "BRANCH", "KIND", "MESSAGE"];
    output::show(&events, |all| output::table(header, all.iter().map(row)))
}

pub async fn run(
    api: &Api,
    tenant: Option<Name>,
    Arguments { last }: Arguments,
) -> anyhow::Result<()> {
    let entries = fetch(api, tenant, api.audit(last), async |it| it.audit(last).await).await?;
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
