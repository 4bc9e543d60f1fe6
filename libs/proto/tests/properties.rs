//! Whatever is encoded decodes to itself, and nothing else makes a decoder panic.

use bytes::{Buf, Bytes, BytesMut};
use flint_pg::Lsn;
use flint_proto::bundle::{BundleFile, StartBundle};
use flint_proto::frame::{Frame, Hello};
use flint_proto::push::{Append, Feedback, Push, PushProgress};
use flint_proto::{BranchId, TenantId, kept, page, push};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn framed(encode: impl FnOnce(&mut BytesMut)) -> Frame {
    let mut out = BytesMut::new();
    encode(&mut out);
    assert_eq!(out.get_u32_le() as usize, out.len());
    Frame { tag: out.get_u8(), body: out.freeze() }
}

#[test]
fn messages_survive_the_wire_and_are_not_taken_for_each_other() {
    let append = Append { start: Lsn::new(7 << 32), wal: Bytes::from_static(b"wal") };
    let feedback = Feedback { xmin: 2, catalog_xmin: 3 };
    let full = Some(push::FullDisk::PageServer(5));
    let progress = PushProgress { accepted: Lsn::new(1), feedback, ingested: Lsn::new(4), full };
    let (first, second) = (framed(|out| append.encode(out)), framed(|out| progress.encode(out)));
    assert_eq!(Push::decode(first.clone()).unwrap(), Push::Append(append));
    assert_eq!(PushProgress::decode(second.clone()).unwrap(), progress);
    assert!(Push::decode(second).is_err() && PushProgress::decode(first).is_err());
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn messages_come_back_as_they_were_sent(
        ids: [[u8; 16]; 2],
        numbers in prop::array::uniform3(0..1u64 << 62),
        bytes in vec(any::<u8>(), 1..300).prop_map(Bytes::from),
    ) {
        let [a, b, c] = numbers;
        let (tenant, branch) = (TenantId::from_bytes(ids[0]), BranchId::from_bytes(ids[1]));
        let hello = Hello { tenant, branch, epoch: a, token: bytes.clone() };
        let frame = framed(|out| hello.encode(page::PROTOCOL, out));
        prop_assert!(Hello::decode(page::PROTOCOL, frame.clone()).ok() == Some(hello));
        prop_assert!(Hello::decode(push::PROTOCOL, frame).is_err());

        let append = Append { start: Lsn::new(a), wal: bytes.clone() };
        prop_assert!(Push::decode(framed(|out| append.encode(out))).ok() == Some(Push::Append(append)));
        let feedback = Feedback { xmin: b, catalog_xmin: c };
        let full = Some(push::FullDisk::Safekeeper(b as u32));
        let progress = PushProgress { accepted: Lsn::new(a), feedback, ingested: Lsn::new(c), full };
        prop_assert_eq!(PushProgress::decode(framed(|out| progress.encode(out))).ok(), Some(progress));

        let files = vec![BundleFile::whole("global/x", bytes)];
        let bundle = StartBundle { lsn: Lsn::new(a), directories: vec!["global".into()], files };
        let encoded = bundle.encode();
        prop_assert!(StartBundle::decode(&encoded[..b as usize % encoded.len()]).is_err());
        prop_assert_eq!(StartBundle::decode(&encoded).ok(), Some(bundle));
    }

    #[test]
    fn a_clean_stop_is_refused_or_lists_no_more_than_it_holds(
        kind in prop::sample::select(&b"SDCTtUEx"[..]),
        body in vec(prop_oneof![4 => Just(0u8), 1 => any::<u8>()], 0..100),
    ) {
        let message = kept::Message::decode([&[1, kind], &body[..]].concat().into());
        if let Ok(kept::Message::CleanStop(relations, whole)) = message {
            prop_assert!(whole == body && 4 + 24 * relations.len() <= body.len());
        }
    }

    #[test]
    fn a_page_request_is_refused_or_within_its_bounds(
        tag in prop::sample::select(&b"SRLDUx"[..]),
        body in prop::sample::select(vec![24, 25, 28, 33, 45, 49, 52, 53])
            .prop_flat_map(|length| vec(prop_oneof![0..3u8, Just(255)], length)),
    ) {
        let request = page::Request::decode(Frame { tag, body: body.into() });
        if let Ok(page::Request { query: page::Query::Read { blocks, .. }, .. }) = request {
            prop_assert!((1..=page::READ_BLOCKS_MAX).contains(&(blocks.len() as u16)));
            prop_assert!(blocks.windows(2).all(|pair| pair[0] < pair[1]));
        }
    }
}
