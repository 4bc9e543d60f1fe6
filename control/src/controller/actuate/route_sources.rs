//! What the routes were last made from, so that only those of changed tenants are made again.

use std::collections::HashMap;
use std::sync::Arc;

use flint_proto::agent_api::{ComputeKey, Name};

use crate::model::{Active, ActiveTenant, Survey};

#[derive(Default)]
pub struct RouteSources {
    tenants: HashMap<Name, Arc<ActiveTenant>>,
    survey: Arc<Survey>,
    /// The endpoints that get no new clients for now, once for each reason.
    pub withdrawn: Vec<ComputeKey>,
    withdrawn_before: Vec<ComputeKey>,
}

type Tenants = Vec<Arc<ActiveTenant>>;

impl RouteSources {
    /// Returns the tenants whose routes may differ now, as they were and as they are.
    pub fn update(&mut self, active: &Active, survey: &Arc<Survey>) -> (Tenants, Tenants) {
        let has_news = !Arc::ptr_eq(&std::mem::replace(&mut self.survey, survey.clone()), survey);
        let before = std::mem::replace(&mut self.withdrawn_before, self.withdrawn.clone());
        let stale = self.tenants.extract_if(|name, old| {
            active.0.get(name).is_none_or(|new| !Arc::ptr_eq(old, new))
                || has_news && old.endpoints.iter().any(|row| row.should_run)
                || before.iter().chain(&self.withdrawn).any(|key| key.tenant == *name)
        });
        let old = stale.map(|(_, tenant)| tenant).collect();
        let new = active.0.values().filter(|it| !self.tenants.contains_key(&it.row.name));
        let new: Tenants = new.cloned().collect();
        self.tenants.extend(new.iter().map(|it| (it.row.name.clone(), it.clone())));
        (old, new)
    }
}
