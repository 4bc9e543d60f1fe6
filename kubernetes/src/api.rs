//! The five calls that Flint makes to the Kubernetes API, all within the pod's own namespace.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use reqwest::{Certificate, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Where the chart mounts the pod's token, its namespace and the cluster's authority.
const FOLDER: &str = "/kubernetes";
const CALL_WAIT: Duration = Duration::from_secs(10);

/// The contents of a Secret, by key.
pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug)]
pub struct StatefulSet {
    pub replicas: u32,
    /// The revision that its pods should have, unless Kubernetes has yet to see its last change.
    pub revision: Option<String>,
}

#[derive(Debug)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub revision: String,
    /// Whether its service runs, and has answered `/live`.
    pub has_started: bool,
    pub unready_for: Option<Duration>,
    pub is_terminating: bool,
}

pub struct Api {
    http: reqwest::Client,
    origin: String,
    namespace: String,
}

fn read(file: &str) -> Result<String> {
    let path = format!("{FOLDER}/{file}");
    std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
}

/// Returns `None` for an answer with the status `tolerated`.
async fn send<T: DeserializeOwned>(
    request: RequestBuilder,
    tolerated: Option<StatusCode>,
) -> Result<Option<T>> {
    let answer = request.send().await.context("the Kubernetes API does not answer")?;
    let status = answer.status();
    if Some(status) == tolerated {
        return Ok(None);
    }
    let body: Value = answer.json().await?;
    ensure!(status.is_success(), "the Kubernetes API answered {status}: {}", body["message"]);
    Ok(Some(serde_json::from_value(body)?))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

impl Api {
    pub fn open() -> Result<Api> {
        let variable = |name| std::env::var(name).context("this program runs only in a pod");
        let (host, port) =
            (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let authorities = Certificate::from_pem_bundle(read("ca.crt")?.as_bytes())?;
        let http = reqwest::Client::builder().no_proxy().timeout(CALL_WAIT);
        let http = http.tls_certs_only(authorities).build()?;
        Ok(Api { http, origin: format!("https://{host}:{port}"), namespace: read("namespace")? })
    }

    /// The kubelet replaces the token from time to time.
    fn call(&self, method: Method, group: &str, path: &str) -> Result<RequestBuilder> {
        let url = format!("{}/{group}/namespaces/{}/{path}", self.origin, self.namespace);
        Ok(self.http.request(method, url).bearer_auth(read("token")?))
    }

    pub async fn stateful_set(&self, name: &str) -> Result<StatefulSet> {
        let call = self.call(Method::GET, "apis/apps/v1", &format!("statefulsets/{name}"))?;
        let set: Value = send(call, None).await?.unwrap_or_default();
        let is_seen = set["status"]["observedGeneration"] == set["metadata"]["generation"];
        Ok(StatefulSet {
            replicas: u32::deserialize(&set["spec"]["replicas"])?,
            revision: is_seen.then(|| text(&set["status"]["updateRevision"])),
        })
    }

    /// The pods of every Flint in the namespace.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let call = self.call(Method::GET, "api/v1", "pods")?;
        let call = call.query(&[("labelSelector", "app.kubernetes.io/name=flint")]);
        let list: Value = send(call, None).await?.unwrap_or_default();
        let pods = list["items"].as_array().into_iter().flatten().map(|pod| {
            let list = |name| pod["status"][name].as_array().into_iter().flatten();
            let ready = list("conditions").find(|it| it["type"] == "Ready").unwrap_or(&Value::Null);
            let since = humantime::parse_rfc3339(&text(&ready["lastTransitionTime"])).ok();
            let age = since.and_then(|it| it.elapsed().ok()).unwrap_or_default();
            let metadata = &pod["metadata"];
            let is_service =
                |it: &&Value| it["name"] == metadata["labels"]["app.kubernetes.io/component"];
            Pod {
                name: text(&metadata["name"]),
                uid: text(&metadata["uid"]),
                revision: text(&metadata["labels"]["controller-revision-hash"]),
                has_started: list("containerStatuses")
                    .filter(is_service)
                    .any(|it| it["started"] == true),
                unready_for: (ready["status"] != "True").then_some(age),
                is_terminating: !metadata["deletionTimestamp"].is_null(),
            }
        });
        Ok(pods.collect())
    }

    /// Fails while the pod's disruption budget does not allow it.
    pub async fn evict(&self, Pod { name, uid, .. }: &Pod) -> Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let call = self.call(Method::POST, "api/v1", &format!("pods/{name}/eviction"))?;
        send::<Value>(call.json(&eviction), None).await.map(drop)
    }

    /// A Secret that does not exist has no files.
    pub async fn secret(&self, name: &str) -> Result<Files> {
        #[derive(Default, Deserialize)]
        struct Secret {
            #[serde(default)]
            data: BTreeMap<String, String>,
        }
        let call = self.call(Method::GET, "api/v1", &format!("secrets/{name}"))?;
        let secret: Secret = send(call, Some(StatusCode::NOT_FOUND)).await?.unwrap_or_default();
        secret.data.into_iter().map(|(key, it)| Ok((key, BASE64_STANDARD.decode(it)?))).collect()
    }

    /// This is a server-side apply, because a role can allow that for some names only.
    pub async fn save_secret(&self, name: &str, files: &Files) -> Result<()> {
        let data = BTreeMap::from_iter(files.iter().map(|it| (it.0, BASE64_STANDARD.encode(it.1))));
        let metadata = json!({"name": name, "labels": {"app.kubernetes.io/name": "flint"}});
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data});
        let call = self.call(Method::PATCH, "api/v1", &format!("secrets/{name}"))?;
        let call = call.query(&[("fieldManager", "flint"), ("force", "true")]);
        let call = call.header("content-type", "application/apply-patch+yaml");
        send::<Value>(call.body(secret.to_string()), None).await.map(drop)
    }
}
