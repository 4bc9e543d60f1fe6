//! A running source, which Postgres's client programs reach.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::ensure;
use flint_host::PgInstall;
use flint_host::process::die_with_parent;
use serde::de::DeserializeOwned;

pub struct Server<'a> {
    pub postgres: &'a PgInstall,
    pub url: &'a str,
    pub password: Option<&'a str>,
}

impl Server<'_> {
    /// The program runs as the caller, whose variables, password file and certificates it may need.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.postgres.dir().join("bin").join(program));
        command.args(["--no-password", "--dbname", self.url]).stdin(Stdio::null());
        command.env("PGCONNECT_TIMEOUT", "30").envs(std::env::vars_os());
        command.envs(self.password.map(|password| ("PGPASSWORD", password)));
        command
    }

    /// Returns the value of an SQL expression, by way of JSON.
    pub async fn value<T: DeserializeOwned>(&self, expression: &str) -> anyhow::Result<T> {
        let query = format!("select coalesce(to_json({expression}), 'null')");
        let mut psql = self.command("psql");
        die_with_parent(psql.args(["-XAt", "-c", &query]));
        let answer = tokio::process::Command::from(psql).kill_on_drop(true).output().await?;
        ensure!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr).trim());
        Ok(serde_json::from_str(&String::from_utf8_lossy(&answer.stdout))?)
    }

    /// Returns `None` if the server has no such file. Only a superuser may ask.
    pub async fn read_file(&self, path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
        let read = format!("encode(pg_read_binary_file({}, 0, 1e8::int, true), 'hex')", text(path));
        Ok(self.value::<Option<String>>(&read).await?.map(hex::decode).transpose()?)
    }

    pub async fn list_folder(&self, path: &Path) -> anyhow::Result<Vec<String>> {
        self.value(&format!("array(select pg_ls_dir({}))", text(path))).await
    }
}

fn text(path: &Path) -> String {
    let hex = hex::encode(path.as_os_str().as_encoded_bytes());
    format!("convert_from(decode('{hex}', 'hex'), getdatabaseencoding())")
}
