//! How many services a new folder gets, whether it uses TLS, and where its object store is.

use flint_control::backups::{Backup, Shape};
use flint_objects::Objects;

use crate::output::progress;

const COUNT_MAX: u8 = 9;
/// Three is the fewest safekeepers that survive the loss of one.
const SAFEKEEPERS_IF_UNKNOWN: usize = 3;
const SMALLEST: Shape = Shape {
    safekeepers: 1,
    pageservers: 1,
    agents: 1,
    service_tls: false,
    api_tls: false,
    controllers: 1,
};

fn count() -> impl clap::builder::TypedValueParser<Value = u8> {
    clap::value_parser!(u8).range(1..=i64::from(COUNT_MAX))
}

/// A higher count than before adds services, also while Flint runs. Drained ones do not count.
#[derive(clap::Args)]
pub struct ShapeFlags {
    /// The number of safekeepers; a higher one than before adds some [default: as before, or 1]
    #[arg(long, value_name = "N", value_parser = count())]
    pub safekeepers: Option<u8>,
    /// The number of page servers; a higher one than before adds some [default: as before, or 1]
    #[arg(long, value_name = "N", value_parser = count())]
    pub pageservers: Option<u8>,
    /// The number of agents; a higher one than before adds some [default: as before, or 1]
    #[arg(long, value_name = "N", value_parser = count())]
    pub agents: Option<u8>,
    /// The number of routers; a higher one than before adds some [default: as before, or 1]
    #[arg(long, value_name = "N", value_parser = count())]
    pub routers: Option<u8>,
    /// The number of controllers, of which one leads [default: as before, or 1]
    #[arg(long, value_name = "N", value_parser = count())]
    pub controllers: Option<u8>,
    /// Use TLS from now on, for the API, for SQL and between the services, with the certificates in "tls"
    #[arg(long)]
    pub tls: bool,
    /// Bring back a Flint that had TLS without it
    #[arg(long, conflicts_with = "tls")]
    pub no_tls: bool,
    /// The object store, the first time: a folder, or s3://BUCKET/PREFIX[?endpoint=URL&region=NAME]
    /// with credentials in AWS_* [default: the folder "objects"]
    #[arg(long, value_name = "FOLDER|URL", env = "FLINT_OBJECT_STORE")]
    pub object_store: Option<String>,
}

impl ShapeFlags {
    /// Returns `earlier`, except where a flag says otherwise. A folder has TLS everywhere or
    /// nowhere.
    fn applied_to(&self, earlier: Shape) -> Shape {
        let count = |flag: Option<u8>, earlier: usize| {
            flag.map_or(earlier.clamp(1, COUNT_MAX.into()), usize::from)
        };
        let tls = self.tls || !self.no_tls && (earlier.service_tls || earlier.api_tls);
        Shape {
            safekeepers: count(self.safekeepers, earlier.safekeepers),
            pageservers: count(self.pageservers, earlier.pageservers),
            agents: count(self.agents, earlier.agents),
            service_tls: tls,
            api_tls: tls,
            controllers: count(self.controllers, earlier.controllers),
        }
    }
}

/// `backup` is the newest backup in `objects`, if a Flint has used that store before.
pub async fn choose(
    flags: &ShapeFlags,
    objects: &Objects,
    backup: Option<&Backup>,
) -> anyhow::Result<Shape> {
    let Some(backup) = backup else { return Ok(flags.applied_to(SMALLEST)) };
    let shape = flags.applied_to(match backup.shape {
        Some(recorded) => recorded,
        None => infer(objects, &backup.database).await?,
    });
    progress(format_args!("bringing back the Flint in the object store, with {shape}"));
    if backup.shape.is_none() {
        progress(
            "an older build wrote that store, and did not record its services or whether it \
             used TLS; flags on the first `flint up` in a folder set the counts",
        );
        if !shape.service_tls && !flags.no_tls {
            progress("TLS is off; to turn it on, run `flint down` and then `flint up --tls`");
        }
    } else if let Some(recorded) = backup.shape.filter(|recorded| *recorded != shape) {
        progress(format_args!("it had {recorded}"));
    }
    Ok(shape)
}

/// Without a recorded shape, a page server is known by its uploads and an agent by its endpoints.
/// Safekeepers and TLS leave no trace. TLS stays off, because it would lock out clients that
/// have worked without it, and it can be turned on afterwards.
async fn infer(objects: &Objects, database: &[u8]) -> anyhow::Result<Shape> {
    let pageservers = objects.list("v1/pageservers").await?.len();
    let agents = highest_agent(database)?.min(COUNT_MAX.into());
    Ok(Shape { safekeepers: SAFEKEEPERS_IF_UNKNOWN, pageservers, agents, ..SMALLEST })
}

/// Returns the highest N for which an endpoint is on `agent-N`.
fn highest_agent(database: &[u8]) -> anyhow::Result<usize> {
    // These two bytes of the header say "WAL mode", in which SQLite opens nothing in memory.
    let mut database = database.to_vec();
    database.iter_mut().skip(18).take(2).for_each(|byte| *byte = 1);
    let mut db = rusqlite::Connection::open_in_memory()?;
    db.deserialize_read_exact(rusqlite::MAIN_DB, &database[..], database.len(), true)?;
    let query = "SELECT coalesce(max(CAST(substr(agent, 7) AS INTEGER)), 0) FROM endpoints
                 WHERE agent GLOB 'agent-[0-9]*'";
    Ok(db.query_row(query, [], |row| row.get(0))?)
}
