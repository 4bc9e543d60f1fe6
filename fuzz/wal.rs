//! Fuzzes the WAL decoder and native redo. Random bytes never have a valid CRC, so the input is
//! also tried as the body of a well-formed record.

#![no_main]

mod limit;

use flint_pg::wal::{WAL_PAGE_SIZE, start_headers};
use flint_pg::{BlockTag, Lsn, PAGE_SIZE, Record, WalDecoder, WalScanner};

const RECORD_HEADER_BYTES: usize = 24;

fn decode(start: Lsn, mut wal: &[u8]) {
    WalScanner::new(start, None, None).feed(wal).ok();
    let mut decoder = WalDecoder::new(start, None, None);
    while let Ok(Some(record)) = decoder.next_record(&mut wal) {
        for block in record.blocks() {
            record.block_data(block);
            record.restore_image(block);
            record.final_image(block);
            redo(&record, block.tag);
        }
        record.record_type().ok();
        record.effect().ok();
    }
}

/// Applies the record to a heap page and a B-tree page, each filled with the record's last bytes.
fn redo(record: &Record, tag: BlockTag) {
    let tail = &record.bytes()[record.bytes().len().saturating_sub(64)..];
    for special in [PAGE_SIZE as u16, PAGE_SIZE as u16 - 16] {
        let mut page = [0; PAGE_SIZE];
        page[12..18].copy_from_slice([40, 8000, special].map(u16::to_ne_bytes).as_flattened());
        page[24..40].copy_from_slice(&tail[tail.len() - 16..]);
        page[8000..8000 + tail.len()].copy_from_slice(tail);
        flint_pg::redo::apply(&mut page, tag, record.end(), record.bytes());
    }
}

/// Lays a record out from the middle of a page, with a header at each page's start.
fn as_record(start: Lsn, rmgr: u8, info: u8, body: &[u8]) -> Vec<u8> {
    let length = (RECORD_HEADER_BYTES + body.len()) as u32;
    let mut record = [length, 700].map(u32::to_ne_bytes).concat();
    record.extend((start.get() - 64).to_ne_bytes());
    record.extend([info, rmgr, 0, 0]);
    record.extend(crc32c::crc32c_append(crc32c::crc32c(body), &record).to_ne_bytes());
    record.extend(body);

    let (mut wal, mut rest) = (Vec::new(), &record[..]);
    loop {
        let room = WAL_PAGE_SIZE - (start + wal.len() as u64).page_offset();
        wal.extend(rest.split_off(..room.min(rest.len())).unwrap_or_default());
        if rest.is_empty() {
            wal.resize(wal.len().next_multiple_of(8), 0);
            return wal;
        }
        let (_, mut header) = start_headers(start + wal.len() as u64 + 64, 1).remove(1);
        header[16..20].copy_from_slice(&(rest.len() as u32).to_ne_bytes());
        wal.extend(header);
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [mode, rmgr, info, body @ ..] = input else { return };
    let start = Lsn::of_segment(2) + (WAL_PAGE_SIZE as u64 - 512);
    match mode % 4 {
        0 => decode(Lsn::new(Lsn::of_segment(2).get() - 8 * u64::from(*rmgr)), body),
        1 => decode(start, &as_record(start, *rmgr, *info, body)),
        _ => {
            let main_data = [&[254][..], &(body.len() as u32).to_ne_bytes(), body].concat();
            decode(start, &as_record(start, *rmgr, *info, &main_data));
        }
    }
});
