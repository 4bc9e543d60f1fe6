//! Compares native redo with Postgres's, byte for byte, and counts the records that it takes.

use std::collections::{BTreeMap, HashMap};

use anyhow::ensure;
use bytes::Bytes;
use flint_pageserver::redo::{RedoJob, RedoPool};
use flint_pg::{Lsn, PAGE_SIZE, Record, redo};
use flint_proto::TenantId;
use serde_json::{Value, json};

/// Pages are compared at least this often, so that a later record seldom hides a difference.
const STEP_RECORDS_MAX: usize = 16;
/// A build with assertions fills freed line pointers with this.
const CLOBBERED: u8 = 0x7F;

type Page = [u8; PAGE_SIZE];

pub struct Comparison {
    pool: RedoPool,
    tenant: TenantId,
    /// The type of each record that waits to be applied, by the record's end.
    names: HashMap<Lsn, (&'static str, &'static str)>,
    /// How many page changes of each record type were applied natively, and how many in all.
    counts: BTreeMap<(&'static str, &'static str), (u64, u64)>,
}

impl Comparison {
    pub fn new(pool: RedoPool) -> Comparison {
        let tenant = TenantId::random();
        Comparison { pool, tenant, names: HashMap::new(), counts: BTreeMap::new() }
    }

    pub fn name(&mut self, record: &Record) {
        self.names.extend(record.record_type().map(|it| (record.end(), (it.rmgr, it.name))));
    }

    /// Returns Postgres's pages. All jobs go forward a step at a time, so that they share requests.
    pub fn apply(&mut self, jobs: &[RedoJob]) -> anyhow::Result<Vec<Bytes>> {
        let zeros = Bytes::from_static(&[0; PAGE_SIZE]);
        let mut pages: Vec<_> =
            jobs.iter().map(|it| it.base.clone().unwrap_or(zeros.clone())).collect();
        let mut left: Vec<_> = jobs.iter().map(|job| &job.records[..]).enumerate().collect();
        loop {
            left.retain(|(_, records)| !records.is_empty());
            if left.is_empty() {
                self.names.clear();
                return Ok(pages);
            }
            let (mut steps, mut expected) = (Vec::new(), Vec::new());
            for (index, records) in &mut left {
                let base = Some(pages[*index].clone());
                let mut step = RedoJob { block: jobs[*index].block, base, records: Vec::new() };
                expected.push(self.take_step(&mut step, pages[*index][..].try_into()?, records));
                steps.push(step);
            }
            let results = self.pool.apply(self.tenant, &steps)?.into_iter().zip(expected);
            for (((index, _), step), (theirs, ours)) in left.iter().zip(steps).zip(results) {
                let differs = ours.and_then(|ours| first_difference(&ours, &theirs));
                ensure!(
                    differs.is_none(),
                    "native redo of {} differs from Postgres's at byte {differs:?}, after {:?}",
                    step.block,
                    Vec::from_iter(step.records.iter().map(|(end, _)| (end, self.names.get(end))))
                );
                pages[*index] = theirs;
            }
        }
    }

    /// Moves some records that native redo takes, or one that it declines, into the step.
    /// Returns what it made of the former.
    fn take_step(
        &mut self,
        step: &mut RedoJob,
        mut page: Page,
        records: &mut &[(Lsn, Bytes)],
    ) -> Option<Box<Page>> {
        while let Some((end, record)) =
            records.first().filter(|_| step.records.len() < STEP_RECORDS_MAX)
        {
            let mut next = page;
            let is_native = redo::apply(&mut next, step.block, *end, record).is_some();
            if !is_native && !step.records.is_empty() {
                break;
            }
            let name = self.names.get(end).copied().unwrap_or_default();
            let (native, all) = self.counts.entry(name).or_default();
            (*native, *all) = (*native + u64::from(is_native), *all + 1);
            step.records.push(records.split_off_first()?.clone());
            page = is_native.then_some(next)?;
        }
        Some(Box::new(page))
    }

    pub fn summary(&self) -> Value {
        let kinds = self.counts.iter().map(|((rmgr, name), (native, all))| {
            (format!("{rmgr}/{name}"), json!({"native": native, "all": all}))
        });
        Value::Object(kinds.collect())
    }
}

fn first_difference(ours: &Page, theirs: &[u8]) -> Option<usize> {
    if ours == theirs {
        return None;
    }
    let hole = flint_pg::page::hole(theirs);
    (0..PAGE_SIZE)
        .find(|&at| ours[at] != theirs[at] && !(theirs[at] == CLOBBERED && hole.contains(&at)))
}
