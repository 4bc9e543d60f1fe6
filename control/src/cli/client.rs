//! The typed client of the management API. No other part of the command names a path.

use std::time::Duration;

use axum::http::Method;
use bytes::Bytes;
use flint_client::{Call, Chunks, ClientError, Server, TRANSFER_TIMEOUT};
use flint_control::api::{
    AddNode, ApiToken, AuditEntry, Branch, ChangeBranch, ChangeTenant, CreateBranch, CreateToken,
    CreatedBranch, DeleteBranch, DeleteTenant, DeletedTenant, Drain, Endpoint, ExportQuery,
    MoveBranch, MoveTenant, Node, PAGE_ITEMS_MAX, Page, PageQuery, Promotion, Reconcile,
    RenameBranch, Replicas, Secret, StartEndpoint, Status, Tenant, TokenScope, UndeleteTenant,
    Upgrade, UpgradeQuery,
};
use flint_control::branch_name::BranchName;
use flint_control::events::Event;
use flint_control::logins::{BranchUrls, CreateDatabase, CreateRole, Login, Password, UrlQuery};
use flint_control::restores::{RestoreBranch, RestoredBranch};
use flint_control::usage::Usage;
use flint_proto::TenantId;
use flint_proto::agent_api::{Name, STOP_SECONDS_MAX};
use flint_proto::host_needs::{HostCheck, Needs};
use serde::de::DeserializeOwned;

/// The controller limits each step of a change itself, and says which one failed. This limit is
/// only for a controller that hangs.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(STOP_SECONDS_MAX + 1000);

type List<T> = Result<Vec<T>, ClientError>;

/// The routes of the whole installation.
#[derive(Clone)]
pub struct Api(pub Server);

/// The routes of one tenant.
pub struct TenantApi {
    api: Api,
    pub name: Name,
    /// The file with the authority of the routers' certificate, if that is on this machine.
    pub sql_authority: Option<String>,
}

impl Api {
    fn call(&self, method: Method, path: &str) -> Call<()> {
        let call = self.0.call(method.clone(), &format!("/v1{path}"));
        if method == Method::GET { call } else { call.timeout(CHANGE_TIMEOUT) }
    }

    pub fn tenant(&self, name: &Name) -> TenantApi {
        TenantApi { api: self.clone(), name: name.clone(), sql_authority: None }
    }

    pub async fn tenants(&self) -> List<Tenant> {
        all_pages(|| self.call(Method::GET, "/tenants")).await
    }

    pub async fn deleted_tenants(&self) -> List<DeletedTenant> {
        all_pages(|| self.call(Method::GET, "/deleted-tenants")).await
    }

    pub fn purge_tenant(&self, id: TenantId) -> Call<()> {
        self.call(Method::DELETE, &format!("/deleted-tenants/{id}"))
    }

    pub fn status(&self) -> Call<Status> {
        self.call(Method::GET, "/status").json_answer()
    }

    pub fn reconcile(&self, how: &Reconcile) -> Call<()> {
        self.call(Method::POST, "/reconcile").query(how)
    }

    pub fn check_hosts(&self, needs: &Needs) -> Call<Vec<HostCheck>> {
        self.call(Method::POST, "/host-check").json(needs).json_answer()
    }

    pub async fn nodes(&self) -> List<Node> {
        all_pages(|| self.call(Method::GET, "/nodes")).await
    }

    pub fn add_node(&self, name: &Name, node: &AddNode) -> Call<Node> {
        self.call(Method::PUT, &format!("/nodes/{name}")).json(node).json_answer()
    }

    pub fn node_token(&self, name: &Name) -> Call<Secret> {
        self.call(Method::GET, &format!("/nodes/{name}/token")).json_answer()
    }

    pub fn drain_node(&self, name: &Name) -> Call<()> {
        self.call(Method::POST, &format!("/nodes/{name}/drain")).timeout(TRANSFER_TIMEOUT)
    }

    pub fn delete_node(&self, name: &Name) -> Call<()> {
        self.call(Method::DELETE, &format!("/nodes/{name}"))
    }

    pub async fn tokens(&self) -> List<ApiToken> {
        all_pages(|| self.call(Method::GET, "/tokens")).await
    }

    pub fn create_token(&self, name: &Name, scope: &CreateToken) -> Call<ApiToken> {
        self.call(Method::PUT, &format!("/tokens/{name}")).json(scope).json_answer()
    }

    pub fn delete_token(&self, name: &Name) -> Call<()> {
        self.call(Method::DELETE, &format!("/tokens/{name}"))
    }

    pub async fn audit(&self, count: usize) -> List<AuditEntry> {
        pages(|| self.call(Method::GET, "/audit"), count).await
    }

    pub async fn events(&self, count: usize) -> List<Event> {
        pages(|| self.call(Method::GET, "/events"), count).await
    }

    pub fn metrics_token(&self) -> Call<Secret> {
        self.call(Method::GET, "/metrics-token").json_answer()
    }

    pub fn router_token(&self) -> Call<Secret> {
        self.call(Method::GET, "/router-token").json_answer()
    }
}

impl TenantApi {
    fn call(&self, method: Method, path: &str) -> Call<()> {
        self.api.call(method, &format!("/tenants/{}{path}", self.name))
    }

    fn on_branch(&self, method: Method, branch: &BranchName, path: &str) -> Call<()> {
        self.call(method, &format!("/branches/{}{path}", branch.in_path()))
    }

    pub fn create(&self) -> Call<Tenant> {
        self.call(Method::PUT, "").json_answer()
    }

    /// `body` is a line with an [`Import`](flint_control::api::Import), and then a tar.
    pub fn import(&self, body: Chunks) -> Call<()> {
        self.call(Method::POST, "/import").upload(body)
    }

    pub fn describe(&self) -> Call<Tenant> {
        self.call(Method::GET, "").json_answer()
    }

    pub fn status(&self) -> Call<Status> {
        self.call(Method::GET, "/status").json_answer()
    }

    pub fn usage(&self) -> Call<Usage> {
        self.call(Method::GET, "/usage").json_answer()
    }

    pub async fn audit(&self, count: usize) -> List<AuditEntry> {
        pages(|| self.call(Method::GET, "/audit"), count).await
    }

    pub async fn events(&self, count: usize) -> List<Event> {
        pages(|| self.call(Method::GET, "/events"), count).await
    }

    pub fn change(&self, change: &ChangeTenant) -> Call<Tenant> {
        self.call(Method::PATCH, "").json(change).json_answer()
    }

    pub fn move_to(&self, request: &MoveTenant) -> Call<Tenant> {
        self.call(Method::POST, "/move").json(request).json_answer()
    }

    pub fn move_branch(&self, name: &BranchName, request: &MoveBranch) -> Call<Branch> {
        self.on_branch(Method::POST, name, "/move").json(request).json_answer()
    }

    pub fn delete(&self, how: &DeleteTenant) -> Call<()> {
        self.call(Method::DELETE, "").query(how)
    }

    pub fn undelete(&self, which: &UndeleteTenant) -> Call<Tenant> {
        self.call(Method::POST, "/undelete").json(which).json_answer()
    }

    pub async fn branches(&self) -> List<Branch> {
        all_pages(|| self.call(Method::GET, "/branches")).await
    }

    pub fn caller(&self) -> Call<TokenScope> {
        self.api.call(Method::GET, "/caller").json_answer()
    }

    pub fn branch(&self, name: &BranchName) -> Call<Branch> {
        self.on_branch(Method::GET, name, "").json_answer()
    }

    pub fn create_branch(&self, name: &BranchName, origin: &CreateBranch) -> Call<CreatedBranch> {
        self.on_branch(Method::PUT, name, "").json(origin).json_answer()
    }

    pub fn change_branch(&self, name: &BranchName, change: &ChangeBranch) -> Call<Branch> {
        self.on_branch(Method::PATCH, name, "").json(change).json_answer()
    }

    pub fn rename_branch(&self, name: &BranchName, request: &RenameBranch) -> Call<Branch> {
        self.on_branch(Method::POST, name, "/rename").json(request).json_answer()
    }

    pub fn restore_branch(&self, name: &BranchName, to: &RestoreBranch) -> Call<RestoredBranch> {
        self.on_branch(Method::POST, name, "/restore").json(to).json_answer()
    }

    pub fn reset_branch(&self, name: &BranchName) -> Call<RestoredBranch> {
        self.on_branch(Method::POST, name, "/reset").json_answer()
    }

    pub fn delete_branch(&self, name: &BranchName, how: DeleteBranch) -> Call<()> {
        self.on_branch(Method::DELETE, name, "").query(&how)
    }

    pub fn set_replicas(&self, branch: &BranchName, plan: &Replicas) -> Call<Replicas> {
        self.on_branch(Method::PUT, branch, "/replicas").json(plan).json_answer()
    }

    pub fn upgrade(&self, branch: &BranchName, how: UpgradeQuery) -> Call<Upgrade> {
        self.on_branch(Method::POST, branch, "/upgrade").query(&how).json_answer()
    }

    pub fn set_password(&self, branch: &BranchName, new: &Password) -> Call<Password> {
        self.on_branch(Method::PUT, branch, "/password").json(new).json_answer()
    }

    pub fn create_role(&self, branch: &BranchName, role: &CreateRole) -> Call<Login> {
        self.on_branch(Method::POST, branch, "/roles").json(role).json_answer()
    }

    pub fn create_database(&self, branch: &BranchName, database: &CreateDatabase) -> Call<Login> {
        self.on_branch(Method::POST, branch, "/databases").json(database).json_answer()
    }

    pub fn branch_urls(&self, branch: &BranchName, mut query: UrlQuery) -> Call<BranchUrls> {
        query.sslrootcert = query.sslrootcert.or(self.sql_authority.clone());
        self.on_branch(Method::GET, branch, "/urls").query(&query).json_answer()
    }

    /// The answer is a tar, for [`Call::download`].
    pub fn export(&self, branch: &BranchName, query: &ExportQuery) -> Call<()> {
        self.on_branch(Method::GET, branch, "/export").query(query)
    }

    pub async fn endpoints(&self) -> List<Endpoint> {
        all_pages(|| self.call(Method::GET, "/endpoints")).await
    }

    pub fn endpoint(&self, name: &Name) -> Call<Endpoint> {
        self.call(Method::GET, &format!("/endpoints/{name}")).json_answer()
    }

    pub fn start_endpoint(&self, name: &Name, how: &StartEndpoint) -> Call<Endpoint> {
        self.call(Method::POST, &format!("/endpoints/{name}/start")).json(how).json_answer()
    }

    pub fn promote_endpoint(&self, name: &Name, how: Promotion) -> Call<Endpoint> {
        self.call(Method::POST, &format!("/endpoints/{name}/promote")).query(&how).json_answer()
    }

    pub fn stop_endpoint(&self, name: &Name, drain: Drain) -> Call<Endpoint> {
        self.call(Method::POST, &format!("/endpoints/{name}/stop")).query(&drain).json_answer()
    }

    pub fn delete_endpoint(&self, name: &Name, drain: Drain) -> Call<()> {
        self.call(Method::DELETE, &format!("/endpoints/{name}")).query(&drain)
    }

    pub fn endpoint_log(&self, name: &Name) -> Call<Bytes> {
        self.call(Method::GET, &format!("/endpoints/{name}/log")).raw_answer()
    }
}

async fn all_pages<T: DeserializeOwned + 'static>(list: impl Fn() -> Call<()>) -> List<T> {
    pages(list, usize::MAX).await
}

/// The first `count` items of a list.
async fn pages<T: DeserializeOwned + 'static>(
    list: impl Fn() -> Call<()>,
    count: usize,
) -> List<T> {
    let mut items = Vec::new();
    let mut query = PageQuery { after: None, limit: Some(PAGE_ITEMS_MAX) };
    loop {
        let page: Page<T> = list().query(&query).json_answer().await?;
        items.extend(page.items);
        query.after = page.next;
        if query.after.is_none() || items.len() >= count {
            items.truncate(count);
            return Ok(items);
        }
    }
}
