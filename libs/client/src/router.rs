//! The clients of [`flint_proto::router_api`].

use flint_proto::BranchId;
use flint_proto::router_api::{Poll, Update};
use reqwest::Method;

use crate::call::{Call, Server};

/// The controller, as a router sees it.
#[derive(Debug, Clone)]
pub struct Controller(pub Server);

#[derive(Debug, Clone)]
pub struct Router(pub Server);

impl Controller {
    pub fn routes(&self, poll: &Poll) -> Call<Update> {
        self.0.call(Method::POST, "/router/routes").json(poll).json_answer()
    }

    pub fn wake(&self, branch: BranchId) -> Call<()> {
        self.0.call(Method::POST, &format!("/router/wake/{branch}"))
    }
}

impl Router {
    pub fn cancel(&self, key: &[u8]) -> Call<()> {
        self.0.call(Method::POST, "/router/cancel").body(key.to_vec())
    }
}
