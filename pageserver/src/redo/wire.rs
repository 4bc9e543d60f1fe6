//! The requests that `pageserver/redo/main.c` reads. The answer to one is its jobs' pages.

use flint_pg::PAGE_SIZE;

use super::RedoJob;

pub const VERSION: u32 = 1;

const BATCH_JOBS_MAX: usize = 256;
/// Only a batch of one job can be larger.
const BATCH_BYTES_MAX: usize = 4 << 20;
const REQUEST_BYTES_MAX: usize = 64 << 20;

const REQUEST_HEADER_SIZE: usize = 8;
const JOB_HEADER_SIZE: usize = 32;
const RECORD_HEADER_SIZE: usize = 16;
/// Postgres reads records in place.
const ALIGNMENT: usize = 8;

fn job_size(job: &RedoJob) -> usize {
    let records = job.records.iter().map(|(_, record)| record.len().next_multiple_of(ALIGNMENT));
    let base = if job.base.is_some() { PAGE_SIZE } else { 0 };
    JOB_HEADER_SIZE + base + job.records.len() * RECORD_HEADER_SIZE + records.sum::<usize>()
}

/// Checks jobs and splits them into batches that fit a request.
pub fn batches(jobs: &[RedoJob]) -> Result<Vec<&[RedoJob]>, String> {
    let mut batches = Vec::new();
    let (mut start, mut bytes) = (0, 0);
    for (index, job) in jobs.iter().enumerate() {
        let size = job_size(job);
        if let Some(base) = job.base.as_ref().filter(|base| base.len() != PAGE_SIZE) {
            return Err(format!("{}: the base image has {} bytes", job.block, base.len()));
        }
        if REQUEST_HEADER_SIZE + size > REQUEST_BYTES_MAX {
            return Err(format!("{}: {size} bytes of records are too many", job.block));
        }
        if index > start && (index - start == BATCH_JOBS_MAX || bytes + size > BATCH_BYTES_MAX) {
            batches.push(&jobs[start..index]);
            (start, bytes) = (index, 0);
        }
        bytes += size;
    }
    batches.extend(Some(&jobs[start..]).filter(|rest| !rest.is_empty()));
    Ok(batches)
}

/// Encodes one of the batches that [`batches`] returns.
pub fn encode(batch: &[RedoJob]) -> Vec<u8> {
    let size = REQUEST_HEADER_SIZE + batch.iter().map(job_size).sum::<usize>();
    let mut request = Vec::with_capacity(size);
    let put = |request: &mut Vec<u8>, words: &[u32]| {
        words.iter().for_each(|word| request.extend_from_slice(&word.to_ne_bytes()));
    };
    put(&mut request, &[size as u32, batch.len() as u32]);
    for RedoJob { block, base, records } in batch {
        let rel = block.rel;
        put(&mut request, &[rel.tablespace.get(), rel.database.get(), rel.relation.get()]);
        put(&mut request, &[block.fork.number().into(), block.block]);
        put(&mut request, &[base.is_some().into(), records.len() as u32, 0]);
        request.extend_from_slice(base.as_deref().unwrap_or_default());
        for (end, record) in records {
            request.extend_from_slice(&end.get().to_ne_bytes());
            put(&mut request, &[record.len() as u32, 0]);
            request.extend_from_slice(record);
            request.resize(request.len().next_multiple_of(ALIGNMENT), 0);
        }
    }
    assert_eq!(request.len(), size);
    request
}
