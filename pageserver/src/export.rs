//! A data directory for stock Postgres.
//!
//! Stock recovery needs a real checkpoint record, and one that we made up would not be in the
//! branch's stream. So an export has the state at the last checkpoint's redo point, and looks
//! like a server that crashed. With the WAL from there, recovery brings it to any later LSN.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use bytes::Bytes;
use flint_pg::control::DbState;
use flint_pg::slru::{PAGES_PER_SEGMENT, Slru, segment_file_name};
use flint_pg::{BLOCKS_PER_FILE, ControlFile, Fork, Lsn, PAGE_SIZE, RelFileLocator};
use flint_proto::page::READ_BLOCKS_MAX;
use flint_proto::pageserver_api::ExportPlan;
use flint_service::tar;

use crate::branch::Branch;
use crate::error::{ReadError, ReadResult};
use crate::pages::{Pages, Recipient};
use crate::state::{Cluster, IngestProgress, Relation, Tables, relation_keys, zero_page};
use crate::store::{Key, StoreError, StoreView};
use crate::{bundle, position, slru};

pub struct Export<'a> {
    pages: &'a Pages,
    branch: &'a Branch,
    control: ControlFile,
    /// The LSN as of which the files are exported.
    at: Lsn,
    plan: ExportPlan,
}

impl<'a> Export<'a> {
    pub fn plan(pages: &'a Pages, branch: &'a Branch, lsn: Lsn) -> ReadResult<Export<'a>> {
        branch.wait_for(lsn, 0)?;
        let view = &mut pages.reader_at(branch, lsn)?.view;
        let (progress, last): (IngestProgress, Cluster) =
            (view.require(Key::Progress)?, view.require(Key::Cluster)?);
        let (record, checkpoint) = last.last_checkpoint;
        let at = position::state_at(branch, checkpoint.redo);
        let earlier = &mut pages.reader_at(branch, at)?.view;
        let first: Cluster = earlier.require(Key::Cluster)?;

        let mut control = ControlFile::parse(&branch.origin.control_file)
            .expect("it was checked when the branch was attached");
        control.set_state(DbState::InProduction);
        control.set_checkpoint_lsn(record);
        control.set_checkpoint(&checkpoint);
        control.set_settings(&first.settings);
        let _one_at_a_time = branch.tenant.table_reader.lock();
        let has_tablespaces = |view: &mut StoreView<'_>| {
            Tables::load(view).map(|tables| !tables.tablespaces.rows().is_empty())
        };
        let plan = ExportPlan {
            redo: checkpoint.redo,
            end: progress.end,
            settings: [first.settings, last.settings],
            has_tablespaces: has_tablespaces(earlier)? || has_tablespaces(view)?,
            relation_bytes: 0,
        };
        Ok(Export { pages, branch, control, at, plan })
    }

    /// Each step opens a new view, so that a slow client keeps no old files of the store alive.
    fn view(&self) -> ReadResult<StoreView<'a>> {
        Ok(self.pages.reader_at(self.branch, self.at)?.view)
    }

    /// Calls `visit` with each fork of each relation, and its number of blocks.
    fn for_each_fork<E: From<ReadError> + From<StoreError>>(
        &self,
        mut visit: impl FnMut(RelFileLocator, Fork, u32) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut next = Some(relation_keys(None, None));
        while let Some(range) = next {
            let (keys, rest) = self.view()?.first_keys(range.clone())?;
            next = rest.map(|first| first..=*range.end());
            for key in keys {
                let Key::Relation(rel) = key else { continue };
                let relation = Relation::load(&mut self.view()?, rel)?;
                for fork in Fork::ALL {
                    if let Some(size) = relation.size(fork) {
                        visit(rel, fork, size)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn measured_plan(self) -> ReadResult<ExportPlan> {
        let mut relation_bytes = 0;
        self.for_each_fork(|_, _, size| {
            relation_bytes += u64::from(size) * PAGE_SIZE as u64;
            ReadResult::Ok(())
        })?;
        Ok(ExportPlan { relation_bytes, ..self.plan })
    }

    pub fn write(&self, out: &mut impl Write) -> Result<()> {
        let ((folders, files), unsent) = bundle::within_share(self.branch, || {
            let tables = Tables::load(&mut self.view()?)?;
            ReadResult::Ok((bundle::skeleton(&tables), tables.memory_bytes()))
        })?;
        for folder in folders {
            out.write_all(&tar::folder(&folder))?;
        }
        for file in files {
            out.write_all(&tar::file(&file.path, &file.extents[0].1))?;
        }
        drop(unsent);
        for kind in Slru::ALL {
            self.write_slru(kind, out)?;
        }
        self.for_each_fork(|rel, fork, size| self.write_fork(rel, fork, size, out))?;
        // If the branch or the LSN was removed meanwhile, the lists of keys may have been short.
        self.branch.wait_for(self.at, 0)?;
        self.branch.check_retained(self.at)?;
        // pg_control comes last, so that a folder which was cut short cannot be started.
        out.write_all(&tar::file("global/pg_control", &self.control.encode()))?;
        Ok(out.write_all(&tar::END)?)
    }

    fn write_slru(&self, slru: Slru, out: &mut impl Write) -> Result<()> {
        let (kind, mut view) = (slru::kind_of(slru), self.view()?);
        // Each segment has a bit for each of its pages.
        let mut segments = BTreeMap::<u64, u64>::new();
        let stored = view.keys(Key::Slru(kind, 0)..=Key::Slru(kind, u64::MAX));
        for key in stored.chain(slru::next_pages(&mut view)?.into_iter().map(Ok)) {
            if let Key::Slru(found, page) = key?
                && found == kind
            {
                *segments.entry(page / PAGES_PER_SEGMENT).or_default() |=
                    1 << (page % PAGES_PER_SEGMENT);
            }
        }
        drop(view);
        for (segment, bits) in segments {
            let (mut view, mut pages) = (self.view()?, Vec::<Bytes>::new());
            for index in (0..PAGES_PER_SEGMENT).filter(|index| bits >> index & 1 == 1) {
                if let Some(page) =
                    slru::serve(&mut view, kind, segment * PAGES_PER_SEGMENT + index)?
                {
                    pages.resize(index as usize, zero_page());
                    pages.push(page);
                }
            }
            drop(view);
            if !pages.is_empty() {
                let path = format!("{}/{}", slru.folder(), segment_file_name(segment));
                out.write_all(&tar::file(&path, &pages.concat()))?;
            }
        }
        Ok(())
    }

    fn write_fork(
        &self,
        rel: RelFileLocator,
        fork: Fork,
        size: u32,
        out: &mut impl Write,
    ) -> Result<()> {
        let path = flint_pg::files::fork_path(rel, fork);
        for number in 0..size.div_ceil(BLOCKS_PER_FILE).max(1) {
            let first = number * BLOCKS_PER_FILE;
            let end = size.min(first.saturating_add(BLOCKS_PER_FILE));
            let path = if number == 0 { path.clone() } else { format!("{path}.{number}") };
            out.write_all(&tar::header(&path, u64::from(end - first) * PAGE_SIZE as u64))?;
            for block in (first..end).step_by(READ_BLOCKS_MAX.into()) {
                let blocks = block..end.min(block.saturating_add(READ_BLOCKS_MAX.into()));
                let turn = self.branch.tenant.export_turn.lock();
                let mut reader = self.pages.reader_at(self.branch, self.at)?;
                let pages =
                    reader.read_to_send(rel, fork, &Vec::from_iter(blocks), Recipient::Stock)?;
                drop((reader, turn));
                out.write_all(&pages)?;
            }
        }
        Ok(())
    }
}
