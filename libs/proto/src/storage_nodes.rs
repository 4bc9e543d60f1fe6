//! The addresses of the services that store a branch. Each is `host:port`.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SafekeeperNode {
    pub http: String,
    pub push: String,
    pub replication: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PageserverNode {
    pub http: String,
    pub pages: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "AddressLists", into = "AddressLists")]
pub struct Storage {
    pub safekeepers: Vec<SafekeeperNode>,
    pub pageservers: Vec<PageserverNode>,
}

/// [`Storage`] as the controller's flags give it, and as an agent's records store it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddressLists {
    pub safekeeper_http: Vec<String>,
    pub safekeeper_push: Vec<String>,
    pub safekeeper_replication: Vec<String>,
    pub pageserver_http: Vec<String>,
    pub pageserver_pages: Vec<String>,
}

impl TryFrom<AddressLists> for Storage {
    type Error = &'static str;

    fn try_from(lists: AddressLists) -> Result<Storage, Self::Error> {
        let count = lists.safekeeper_http.len();
        if lists.safekeeper_push.len() != count || lists.safekeeper_replication.len() != count {
            return Err("each safekeeper needs an HTTP, a push and a replication address");
        }
        if lists.pageserver_http.len() != lists.pageserver_pages.len() {
            return Err("each page server needs an HTTP address and a page address");
        }
        let safekeepers = (lists.safekeeper_http.into_iter().zip(lists.safekeeper_push))
            .zip(lists.safekeeper_replication)
            .map(|((http, push), replication)| SafekeeperNode { http, push, replication });
        let pageservers = (lists.pageserver_http.into_iter().zip(lists.pageserver_pages))
            .map(|(http, pages)| PageserverNode { http, pages });
        Ok(Storage { safekeepers: safekeepers.collect(), pageservers: pageservers.collect() })
    }
}

impl From<Storage> for AddressLists {
    fn from(Storage { safekeepers, pageservers }: Storage) -> AddressLists {
        AddressLists {
            safekeeper_http: safekeepers.iter().map(|it| it.http.clone()).collect(),
            safekeeper_push: safekeepers.iter().map(|it| it.push.clone()).collect(),
            safekeeper_replication: safekeepers.iter().map(|it| it.replication.clone()).collect(),
            pageserver_http: pageservers.iter().map(|it| it.http.clone()).collect(),
            pageserver_pages: pageservers.iter().map(|it| it.pages.clone()).collect(),
        }
    }
}
