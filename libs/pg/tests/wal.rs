//! The scanner and the decoder, on crafted and damaged WAL.
//!
//! The writer here spells the format out in numbers, so that it shares no mistake with the crate.

use flint_pg::wal::{
    ForeignDecoder, SEGMENT_SIZE, parse_segment_file_name, segment_file_name, start_headers,
};
use flint_pg::{Effect, Lsn, Record, WalDecoder, WalError, WalScanner, Xid, page};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const SYSTEM: u64 = 77;
const SEGMENT: u64 = SEGMENT_SIZE as u64;
const MESSAGE: u8 = 21;

#[derive(Clone)]
struct Wal {
    origin: u64,
    bytes: Vec<u8>,
    /// Each record's start, end and bytes.
    records: Vec<(Lsn, Lsn, Vec<u8>)>,
}

impl Wal {
    const PREVIOUS: Lsn = Lsn::new(0x28);

    fn at(origin: u64) -> Wal {
        Wal { origin, bytes: Vec::new(), records: Vec::new() }
    }

    fn position(&self) -> u64 {
        self.origin + self.bytes.len() as u64
    }

    fn header_if_due(&mut self, continued: usize) {
        let page = self.position();
        let long = page.is_multiple_of(SEGMENT);
        if page.is_multiple_of(8192) {
            self.bytes.extend(0xD118u16.to_ne_bytes());
            self.bytes.extend((u16::from(continued > 0) | u16::from(long) << 1).to_ne_bytes());
            self.bytes.extend(1u32.to_ne_bytes());
            self.bytes.extend(page.to_ne_bytes());
            self.bytes.extend((continued as u32).to_ne_bytes());
            self.bytes.extend([0; 4]);
        }
        if long {
            self.bytes.extend(SYSTEM.to_ne_bytes());
            self.bytes.extend([SEGMENT as u32, 8192].map(u32::to_ne_bytes).as_flattened());
        }
    }

    fn push(&mut self, rmgr: u8, info: u8, body: &[u8]) -> &mut Wal {
        let previous = self.records.last().map_or(Wal::PREVIOUS, |record| record.0);
        let mut record = [24 + body.len() as u32, 700].map(u32::to_ne_bytes).concat();
        record.extend(previous.get().to_ne_bytes());
        record.extend([info, rmgr, 0, 0]);
        record.extend(crc32c::crc32c_append(crc32c::crc32c(body), &record).to_ne_bytes());
        record.extend(body);

        self.header_if_due(0);
        let start = Lsn::new(self.position());
        for (index, byte) in record.iter().enumerate() {
            self.header_if_due(record.len() - index);
            self.bytes.push(*byte);
        }
        let end =
            self.position().next_multiple_of(if (rmgr, info) == (0, 0x40) { SEGMENT } else { 8 });
        self.bytes.resize((end - self.origin) as usize, 0);
        self.records.push((start, Lsn::new(end), record));
        self
    }

    /// Appends a record of `length` bytes in all.
    fn message(&mut self, length: usize) -> &mut Wal {
        self.push(MESSAGE, 0, &main_data(&vec![0xAB; length - 29]))
    }

    fn scanner(&self) -> WalScanner {
        WalScanner::new(Lsn::new(self.origin), Some(Wal::PREVIOUS), Some(SYSTEM))
    }

    fn decode(&self, chunks: &[&[u8]]) -> Result<Vec<Record>, WalError> {
        let mut decoder = WalDecoder::new(Lsn::new(self.origin), Some(Wal::PREVIOUS), Some(SYSTEM));
        let mut records = Vec::new();
        for mut chunk in chunks.iter().copied() {
            while let Some(record) = decoder.next_record(&mut chunk)? {
                records.push(record);
            }
        }
        Ok(records)
    }

    fn assert_decodes<'a>(&self, chunks: impl IntoIterator<Item = &'a [u8]>) {
        let records = self.decode(&Vec::from_iter(chunks)).expect("the WAL is valid");
        let found = records.iter().map(|one| (one.start(), one.end(), one.bytes().to_vec()));
        assert!(found.eq(self.records.iter().cloned()));
    }
}

fn main_data(data: &[u8]) -> Vec<u8> {
    [&[254][..], &(data.len() as u32).to_ne_bytes(), data].concat()
}

fn only_record(rmgr: u8, info: u8, body: &[u8]) -> Result<Record, WalError> {
    let mut wal = Wal::at(SEGMENT);
    wal.push(rmgr, info, body);
    Ok(wal.decode(&[&wal.bytes])?.remove(0))
}

/// Builds WAL with a header across a page boundary, a record that fills its page, a switch with a
/// headerless page after it, and a record in the next segment.
fn edges() -> Wal {
    let mut wal = Wal::at(2 * SEGMENT - 3 * 8192 - 48);
    wal.message(33).message(8192 - 24 + 8).message(50).push(0, 0x40, &[]).message(31);
    assert_eq!(wal.records[1].0.page_offset(), 8192 - 8);
    assert_eq!(wal.records[1].1.page_offset(), 0);
    assert_eq!(wal.records[3].1, Lsn::new(2 * SEGMENT));
    wal
}

#[test]
fn wal_decodes_wherever_it_is_split() {
    let wal = edges();
    wal.assert_decodes(wal.bytes.chunks(1));
    for split in 0..wal.bytes.len() {
        wal.assert_decodes(<[_; 2]>::from(wal.bytes.split_at(split)));
    }
}

/// Gives what a branch stores for a stock primary's WAL from `origin` on.
fn adapted<'a>(
    (origin, last_record): (Lsn, Lsn),
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> Result<bytes::BytesMut, WalError> {
    let mut decoder = ForeignDecoder::new(origin, Some(last_record), SYSTEM);
    let mut out = bytes::BytesMut::new();
    for mut chunk in chunks {
        while let Some(record) = decoder.next_record(&mut chunk)? {
            record.encode(SYSTEM, &mut out);
        }
    }
    Ok(out)
}

#[test]
fn wal_of_another_timeline_becomes_the_same_wal_on_the_first() {
    let wal = edges();
    let (mut foreign, start) = (wal.bytes.clone(), (Lsn::new(wal.origin), Wal::PREVIOUS));
    for page in foreign[48..].chunks_mut(8192).filter(|page| page[0] != 0) {
        page[4] = 9;
    }
    assert!(wal.decode(&[&foreign]).is_err());
    for size in [1, 7, 8192, foreign.len()] {
        assert!(adapted(start, foreign.chunks(size)).unwrap() == wal.bytes);
    }
    let error = adapted((start.0, Wal::PREVIOUS + 8), [&foreign[..]]).unwrap_err();
    assert!(error.reason.contains("does not continue"), "{error}");
}

#[test]
fn a_record_that_a_crash_left_unfinished_becomes_a_filler() {
    // The unfinished record has part of its header, some of its page, or more than a segment's end.
    for (room, pages) in [(8, 0), (1000, 0), (1000, 3)] {
        let mut wal = Wal::at(2 * SEGMENT - 8192 - room - 40);
        wal.message(40).message(50_000).records.pop();
        wal.bytes.truncate((40 + room + pages * 8192) as usize);
        let page = wal.bytes.len();
        wal.push(0, 0xD0, &[&[255, 16][..], &[0; 16]].concat()).message(60).message(70);
        wal.bytes[page + 2] |= 8;

        let all = adapted((Lsn::new(wal.origin), Wal::PREVIOUS), wal.bytes.chunks(100)).unwrap();
        let records = wal.decode(&[&all]).unwrap();
        assert!(records.iter().map(Record::end).eq(wal.records.iter().map(|it| it.1)));
        assert_eq!(records[1].effect(), Ok(Effect::None));
        // A later connection continues after any of them with the same bytes.
        for record in &records {
            let offset = (record.end().get() - wal.origin) as usize;
            let rest = adapted((record.end(), record.start()), [&wal.bytes[offset..]]).unwrap();
            assert!(rest == all[offset..]);
        }
    }
}

#[test]
fn the_scanner_reports_whole_records_only_and_survives_being_stored() {
    let wal = edges();
    let mut scanner = wal.scanner();
    for byte in wal.bytes.chunks(1) {
        scanner.feed(byte).unwrap();
        scanner = postcard::from_bytes(&postcard::to_stdvec(&scanner).unwrap()).unwrap();
        let whole = wal.records.iter().rfind(|record| record.1 <= scanner.position());
        let (start, end) = whole.map_or((Wal::PREVIOUS, Lsn::new(wal.origin)), |r| (r.0, r.1));
        assert_eq!((scanner.last_record(), scanner.end()), (Some(start), end));
    }
}

#[test]
fn other_records_can_replace_an_unfinished_one() {
    let mut new = Wal::at(SEGMENT);
    let mut old = new.message(100).clone();
    let shared = new.bytes.len();
    old.message(20_000);
    new.message(9000);

    let mut scanner = old.scanner();
    scanner.feed(&old.bytes[..10_000]).unwrap();
    scanner.rewind();
    scanner.feed(&new.bytes[shared..]).unwrap();
    assert_eq!(scanner.end(), new.records[1].1);
}

#[test]
fn a_switch_can_straddle_a_segment_boundary() {
    let mut wal = Wal::at(2 * SEGMENT - 8);
    wal.push(0, 0x40, &[]).message(40);
    assert_eq!(wal.records[0].1, Lsn::new(3 * SEGMENT));
    wal.assert_decodes([&wal.bytes[..]]);
}

#[test]
fn each_kind_of_damage_is_named_and_changes_nothing() {
    let mut wal = Wal::at(SEGMENT);
    wal.message(9000).message(40);
    let second = (wal.records[1].0.get() - SEGMENT) as usize;
    let cases = [
        (0, 1, "0/1000000: page has magic D119"),
        (2, 2, "invalid flags"),
        (2, 1, "continues a record"),
        (4, 3, "on timeline 2"),
        (24, 1, "from database system 76, not 77"),
        (35, 3, "segments and pages are of 33554432"),
        (43, 0x80, "0/1000028: record has the impossible length"),
        (100, 1, "0/1000028: record has a wrong checksum"),
        (8192 + 2, 1, "continues a record for 0 bytes"),
        (8192 + 2, 9, "overwrites an unfinished record"),
        (8192 + 8, 8, "0/1002000: page has the address 0/1002008"),
        (8192 + 16, 1, "continues a record for 849 bytes, not 848"),
        (second + 8, 8, "record follows 0/1000020, not 0/1000028"),
    ];
    for (offset, bits, reason) in cases {
        let mut bytes = wal.bytes.clone();
        bytes[offset] ^= bits;
        let mut scanner = wal.scanner();
        let error = scanner.feed(&bytes).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
        assert_eq!(scanner, wal.scanner());
        assert_eq!(wal.decode(&[&bytes]).unwrap_err(), error);
    }
    for start in [SEGMENT + 4, SEGMENT + 40, u64::MAX - 7] {
        assert!(WalScanner::new(Lsn::new(start), None, None).feed(&[0; 64]).is_err());
    }
}

#[test]
fn only_a_plain_image_record_gives_a_final_page() {
    let body = |info: u8, page: &[u8]| {
        let image = [60u16, 20].map(u16::to_ne_bytes).concat();
        [&[0, 0x10, 0, 0][..], &image, &[info], &[1; 16], page].concat()
    };
    let image = only_record(0, 0xB0, &body(0x03, &[9; 60])).unwrap();
    let mut expected = [&[9; 20][..], &[0; 8192 - 60], &[9; 40]].concat();
    page::set_lsn(&mut expected, image.end());
    assert_eq!(image.final_image(&image.blocks()[0]), Some(expected));
    assert!(image.blocks()[0].determines_page());

    let zeros = only_record(0, 0xB0, &body(0x03, &[0; 60])).unwrap();
    assert_eq!(zeros.final_image(&zeros.blocks()[0]), Some(vec![0; 8192]));
    let hash_split = only_record(12, 0x40, &body(0x03, &[9; 60])).unwrap();
    assert_eq!(hash_split.final_image(&hash_split.blocks()[0]), None);
    let verification = only_record(10, 0, &body(0x01, &[9; 60])).unwrap();
    assert!(!verification.blocks()[0].determines_page());
}

#[test]
fn records_that_no_workload_writes_and_wrong_layouts() {
    let effect = |rmgr, info, data: &[u8]| only_record(rmgr, info, &main_data(data))?.effect();
    let timelines = [0, 0, 1, 1, 1, 0].map(u32::to_ne_bytes).concat();
    let same = Effect::EndOfRecovery { timeline: 1, previous_timeline: 1 };
    assert_eq!(effect(0, 0x90, &timelines), Ok(same));
    assert_eq!(effect(0, 0x20, &[1]), Ok(Effect::None));
    assert!(effect(0, 0xD0, &[0; 16]).unwrap_err().reason.contains("not supported"));

    let Ok(Effect::Commit(commit)) = effect(1, 0, &[0; 8]) else { panic!("it is a commit") };
    assert_eq!(commit.xid, Xid::new(700));
    assert_eq!(
        effect(1, 0, &[0; 12]).unwrap_err().to_string(),
        "invalid WAL at 0/1000028: cannot use Transaction/COMMIT record: it has 4 bytes too many"
    );
    let many_subxids = [0, 0, 2, i32::MAX].map(i32::to_ne_bytes).concat();
    assert!(effect(1, 0x80, &many_subxids).unwrap_err().reason.contains("cut short"));
}

#[test]
fn start_headers_are_those_of_a_record_that_ends_there() {
    for (end, page) in [(SEGMENT + 104, 0), (SEGMENT + 8192 + 104, 8192)] {
        let mut wal = Wal::at(SEGMENT + page);
        wal.header_if_due(104 - if page == 0 { 40 } else { 24 });
        let headers = start_headers(Lsn::new(end), SYSTEM);
        assert_eq!(headers.last(), Some(&(page as usize, wal.bytes)));
        assert_eq!(headers.len(), if page == 0 { 1 } else { 2 });
    }
    let mut wal = Wal::at(SEGMENT);
    wal.header_if_due(0);
    assert_eq!(start_headers(Lsn::new(SEGMENT + 8192), SYSTEM), [(0, wal.bytes)]);
    assert_eq!(start_headers(Lsn::new(SEGMENT), SYSTEM), []);
}

#[test]
fn positions_and_segments_have_one_name() {
    assert_eq!(Lsn::new(SEGMENT + 40).canonical(), Lsn::new(SEGMENT));
    assert_eq!(Lsn::new(SEGMENT + 8192 + 24).canonical(), Lsn::new(SEGMENT + 8192));
    assert_eq!(Lsn::new(SEGMENT + 8192 + 40).canonical(), Lsn::new(SEGMENT + 8192 + 40));
    assert_eq!(segment_file_name(0x2AB), "0000000100000002000000AB");
    assert_eq!(parse_segment_file_name("0000000100000002000000AB"), Some(0x2AB));
    for name in ["0000000200000002000000AB", "000000010000000200000100", "", "é"] {
        assert_eq!(parse_segment_file_name(name), None);
    }
}

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Generates mostly small numbers and block ids, which get further into a parser than noise does.
fn garbage(length: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![6 => Just(0), 2 => 0..4u8, 1 => 252..=255u8, 1 => any::<u8>()], 0..length)
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn any_records_decode_from_any_chunks(
        back in 1..1000u64,
        lengths in vec(prop_oneof![29..200usize, 29..20_000usize], 1..12),
        chunk in 1..10_000usize,
    ) {
        let mut wal = Wal::at(2 * SEGMENT - 8 * back);
        lengths.into_iter().for_each(|length| _ = wal.message(length));
        wal.assert_decodes(wal.bytes.chunks(chunk));
    }

    #[test]
    fn damage_never_yields_another_record(at in any::<prop::sample::Index>(), noise in garbage(40)) {
        let mut wal = Wal::at(2 * SEGMENT - 64);
        wal.message(50).message(300).message(40);
        let mut bytes = wal.bytes.clone();
        let at = at.index(bytes.len());
        bytes[at..].iter_mut().zip(noise).for_each(|(byte, bits)| *byte ^= bits);
        for (found, written) in wal.decode(&[&bytes]).unwrap_or_default().iter().zip(&wal.records) {
            prop_assert_eq!(&found.bytes()[..], &written.2[..]);
        }
    }
}

proptest! {
    #![proptest_config(config(5000))]

    #[test]
    fn garbage_with_a_valid_checksum_is_a_record_or_an_error_at_its_lsn(
        rmgr in prop_oneof![0..9u8, 18..20u8],
        info in 0..16u8,
        bytes in garbage(100),
    ) {
        // A switch would take a segment of padding.
        prop_assume!((rmgr, info) != (0, 4));
        for body in [main_data(&bytes), bytes] {
            let outcome = only_record(rmgr, info << 4, &body).and_then(|record| {
                for block in record.blocks() {
                    record.block_data(block);
                    assert!(record.restore_image(block).is_none_or(|page| page.len() == 8192));
                }
                record.effect()
            });
            if let Err(error) = outcome {
                prop_assert_eq!(error.lsn, Lsn::new(SEGMENT + 40));
            }
        }
    }
}

#[test]
fn a_large_message_from_sql_is_checked_and_not_held() {
    let message = |database: u32| {
        let mut data = [database, 0, 2, 0, 200_000, 0].map(u32::to_ne_bytes).concat();
        data.extend(b"p\0");
        data.resize(data.len() + 200_000, 7);
        main_data(&data)
    };
    let mut wal = Wal::at(SEGMENT - 4000);
    wal.push(MESSAGE, 0, &message(5)).push(MESSAGE, 0, &message(0));
    let decode = |bytes: &[u8], piece: usize| {
        let decoder = WalDecoder::new(Lsn::new(wal.origin), Some(Wal::PREVIOUS), Some(SYSTEM));
        let (mut decoder, mut records) = (decoder.shortening(), Vec::new());
        for mut chunk in bytes.chunks(piece) {
            while let Some(record) = decoder.next_record(&mut chunk)? {
                records.push(record);
            }
            assert!(!records.is_empty() || decoder.record_bytes() <= 2048);
        }
        Ok::<_, WalError>(records)
    };
    for piece in [1, 2048, 5000, usize::MAX] {
        let records = decode(&wal.bytes, piece).unwrap();
        assert_eq!((records[0].end(), records[0].bytes().len()), (wal.records[0].1, 93));
        assert_eq!(records[0].effect(), Ok(Effect::None));
        assert!(records[1].bytes() == &wal.records[1].2);
    }
    let mut damaged = wal.bytes.clone();
    damaged[150_000] ^= 1;
    assert!(decode(&damaged, 5000).unwrap_err().reason.contains("wrong checksum"));
}
