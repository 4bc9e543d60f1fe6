//! Tests the corners of the layouts that a real workload does not reach. `test_runner/formats`
//! compares the rest with Postgres.

use flint_pg::control::{ControlFileError, DbState};
use flint_pg::index::{self, Kind};
use flint_pg::slru::{self, Slru};
use flint_pg::truncate::{self, MapCut};
use flint_pg::{CATALOG_VERSION, ControlFile, FullXid, Lsn, MultiXactId, Xid, files, heap, page};

const BTP_LEAF: u16 = 1;
const BTP_META: u16 = 8;

/// A page with `flags` four bytes from its end, and `magic` first in its contents.
fn index_page(special_size: u16, flags: u16, magic: u32) -> Vec<u8> {
    let mut page = vec![0; 8192];
    let header = [64, 8192 - special_size, 8192 - special_size, 8192 | 4];
    page[12..20].copy_from_slice(header.map(u16::to_ne_bytes).as_flattened());
    page[24..28].copy_from_slice(&magic.to_ne_bytes());
    page[8188..8190].copy_from_slice(&flags.to_ne_bytes());
    page
}

#[test]
fn a_btree_is_known_by_its_metapage() {
    assert!(index::is_btree_metapage(&index_page(16, BTP_META, 0x053162)));
    let others = [(16, BTP_META, 0xDBAC0DED), (8, BTP_META, 0x053162), (16, BTP_LEAF, 0x053162)];
    for (special_size, flags, magic) in others {
        assert!(!index::is_btree_metapage(&index_page(special_size, flags, magic)));
    }
    assert!(!index::is_btree_metapage(&[0; 8192]));
}

#[test]
fn each_kind_of_index_has_its_own_flags_and_marks_only_on_leaves() {
    const DEAD: u32 = 3 << 15;
    let page_of = |id: u16, flags, pointer| {
        let mut page = index_page(16, flags, pointer);
        page[8190..].copy_from_slice(&id.to_ne_bytes());
        page
    };
    // The last flags are those of a page that has other data in place of line pointers.
    for (id, kind, safe, leaf, other) in [
        (0, Kind::LikeBtree, 1 << 9, BTP_LEAF, BTP_LEAF | 4),
        (0xFF81, Kind::Gist, 1 << 5, 1, 1 | 2),
        (0xFF80, Kind::Hash, 1 << 8, 2, 4),
    ] {
        let mut page = page_of(id, leaf | safe, DEAD);
        assert_eq!(Kind::of(&page), Some(kind));
        assert!(kind.is_standby_safe(&page) && kind.has_marks(&page));
        kind.set_standby_safe(&mut page, false);
        kind.remove_marks(&mut page);
        assert!(page == page_of(id, leaf, 1 << 15));
        assert!(!kind.has_marks(&page_of(id, other, DEAD)));
    }
    assert_eq!(Kind::of(&index_page(8, BTP_LEAF, 0)), None);
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn heap_hints_only_add_bits_whatever_the_page_holds(
        contents in proptest::collection::vec(proptest::num::u8::ANY, 8192 - 24),
        lower in 0..3000u16,
    ) {
        let mut page = index_page(0, 0, 0);
        page[12..16].copy_from_slice([lower, 3000].map(u16::to_ne_bytes).as_flattened());
        page[24..].copy_from_slice(&contents);
        let mut hinted = page.clone();
        heap::set_hints(&mut hinted, |_| Ok::<_, ()>(slru::XactStatus::Committed)).unwrap();
        assert!(hinted[..3000] == page[..3000]);
        assert!(page.iter().zip(&hinted).all(|(old, new)| old & new == *old));
    }
}

#[test]
fn a_checksum_covers_the_block_number_and_spares_a_new_page() {
    let mut page = index_page(16, 0, 5);
    page::set_checksum(&mut page, 7);
    assert!(page::verify(&page, 7) && !page::verify(&page, 8));
    page[5000] ^= 1;
    assert!(!page::verify(&page, 7));

    let mut new = vec![0; 8192];
    page::set_checksum(&mut new, 7);
    assert!(new == [0; 8192] && page::verify(&new, 7));
    page::set_lsn(&mut new, Lsn::new(8));
    assert!(!page::verify(&new, 7));
}

#[test]
fn truncation_cuts_the_visibility_map_in_the_middle_of_a_byte() {
    let cut = |blocks, clear_tail| MapCut { blocks, clear_tail };
    let cuts = [0, 1, 32672, 32673].map(truncate::vm_cut);
    assert_eq!(cuts, [cut(0, false), cut(1, true), cut(1, false), cut(2, true)]);

    let mut page = vec![0xFF; 8192];
    truncate::clear_vm_tail(&mut page, 32672 + 7);
    assert!(page == [&[0xFF; 25][..], &[0x3F], &[0; 8166]].concat());
}

#[test]
fn truncation_keeps_the_free_space_maps_upper_pages() {
    let cut = |blocks, clear_tail| MapCut { blocks, clear_tail };
    let cuts = [0, 1, 4069, 4070, 4069 * 4069 + 1].map(truncate::fsm_cut);
    assert_eq!(cuts, [cut(2, false), cut(3, true), cut(3, false), cut(4, true), cut(4073, true)]);

    let (root, leaves) = (28, 28 + 4095);
    let mut page = vec![0; 8192];
    page[root] = 200;
    page[leaves..][..4].copy_from_slice(&[1, 9, 2, 200]);
    truncate::clear_fsm_tail(&mut page, 3);
    assert_eq!((page[root], &page[leaves..][..4]), (9, &[1, 9, 2, 0][..]));
}

#[test]
fn slrus_wrap_around() {
    let last = Slru::Xact.page_of(u32::MAX) / slru::PAGES_PER_SEGMENT;
    assert!(Slru::Xact.segment_precedes(last, 0) && Slru::Xact.segment_precedes(0, 32));
    assert!(!Slru::Xact.segment_precedes(0, 31) && !Slru::Xact.segment_precedes(0, last * 32));

    let (first, last) = (MultiXactId::FIRST, MultiXactId::new(u32::MAX));
    assert_eq!(slru::multixact_offsets(last, u32::MAX - 1, 2), [(last, u32::MAX - 1), (first, 1)]);
    assert_eq!(slru::offsets_cutoff_page(first), 0x1F_FFFF);
    let segments: Vec<_> = slru::truncated_member_segments(u32::MAX, 2 * 32 * 1636).collect();
    assert_eq!(segments, [0x14078, 0, 1]);
    assert_eq!(slru::truncated_member_segments(5, 9).count(), 0);
}

#[test]
fn state_files_carry_epochs_and_checksums() {
    let xid = FullXid::from_parts(1, Xid::new(0x2EE));
    assert_eq!(files::two_phase_path(xid), "pg_twophase/00000001000002EE");

    let origins = vec![(3, Lsn::new(1 << 40))];
    let mut file = files::origins_file(origins.clone());
    assert_eq!(files::parse_origins_file(&file), Some(origins));
    file[4] ^= 1;
    assert_eq!(files::parse_origins_file(&file), None);
}

fn control_file(segment_size: u32) -> Vec<u8> {
    let mut file = vec![0; 8192];
    let sizes = [(216, 8192), (220, 131_072), (224, 8192), (228, segment_size)];
    for (offset, word) in [(8, 1800), (12, CATALOG_VERSION)].into_iter().chain(sizes) {
        file[offset..][..4].copy_from_slice(&word.to_ne_bytes());
    }
    // The default signedness of char, which has no accessor.
    file[256] = 1;
    let crc = crc32c::crc32c(&file[..292]);
    file[292..296].copy_from_slice(&crc.to_ne_bytes());
    file
}

#[test]
fn a_control_file_keeps_what_is_not_changed() {
    let file = control_file(16 << 20);
    let mut control = ControlFile::parse(&file).unwrap();
    assert!(control.encode() == file);

    let (mut checkpoint, mut settings) = (control.checkpoint(), control.settings());
    checkpoint.oldest_active_xid = Xid::new(9);
    settings.track_commit_timestamp = true;
    control.set_checkpoint(&checkpoint);
    control.set_settings(&settings);
    control.set_state(DbState::ShutDown);
    let again = ControlFile::parse(&control.encode()).unwrap();
    assert_eq!((again.checkpoint(), again.settings()), (checkpoint, settings));
    assert_eq!((again.state(), again.encode()[256]), (DbState::ShutDown, 1));
}

#[test]
fn a_control_file_that_is_damaged_or_foreign_is_refused() {
    let error = |file: &[u8]| ControlFile::parse(file).unwrap_err();
    let mut file = control_file(16 << 20);
    assert_eq!(error(&file[..100]), ControlFileError::TooShort(100));
    file[40] ^= 1;
    assert_eq!(error(&file), ControlFileError::Damaged);
    file[8..12].copy_from_slice(&1900u32.to_ne_bytes());
    assert_eq!(error(&file).to_string(), "pg_control has version 1900, and this build needs 1800");
    assert!(error(&control_file(1 << 20)).to_string().contains("WAL segment size 1048576"));
}
