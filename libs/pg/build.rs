//! Generates the layouts and constants in `sys` from Postgres's headers.

use std::env;
use std::error::Error;
use std::path::PathBuf;

const TYPES: &[&str] = &[
    "BTMetaPageData|(BT|GIST|Hash)PageOpaqueData|FSMPageData|PageHeaderData",
    "ControlFileData|ForkNumber|LOCKTAG|LockTagType|RmgrIds|WalLevel",
    "HeapTupleHeaderData|IndexTupleData|XLogLongPageHeaderData|XLogRecord",
    "xl_btree_(insert|split)|xl_heap_.*|xlhp_.*|xl_logical_message",
    "xl_(clog|commit_ts|dbase|multixact|relmap|replorigin|smgr|standby|tblspc|xact)_.*",
    "xl_(end_of_recovery|invalidations|overwrite_contrecord|parameter_change|running_xacts)",
];

const CONSTANTS: &[&str] = &[
    "(BKPBLOCK|BKPIMAGE|BTP|CLOG|COMMIT_TS|FLINT|SMGR_TRUNCATE|TRANSACTION_STATUS|TWOPHASE_RM)_.*",
    "(LP|PD|VISIBILITYMAP|XACT_XINFO|XLH|XLHL|XLHP|XLOG|XLP|XLR)_.*",
    "BT_(IS_POSTING|OFFSET_MASK)|INDEX_SIZE_MASK|MovedPartitionsOffsetNumber",
    "AccessExclusiveLock|BITS_PER_HEAPBLOCK|BLCKSZ|BTREE_MAGIC|CATALOG_VERSION_NO",
    "(DEFAULT|GLOBAL)TABLESPACE_OID|MAXIMUM_ALIGNOF|MAX_BT_CYCLE_ID|PG_PAGE_LAYOUT_VERSION",
    "PG_CONTROL_(FILE_SIZE|VERSION)|PG_MAJORVERSION_NUM|PG_VERSION|RELSEG_SIZE|SLRU_PAGES_PER_SEGMENT",
    "(GIST|HASHO)_PAGE_ID|HEAP_(COMBOCID|(HOT|KEYS)_UPDATED|MOVED|LOCK_MASK|XM(IN|AX)_.*)",
    "F_(DELETED|HAS_GARBAGE|LEAF)|LH_.*|XLogRecordMaxSize",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=FLINT_PG_INCLUDE");
    println!("cargo::rerun-if-changed=bindings.h");
    let include = env::var("FLINT_PG_INCLUDE")
        .map_err(|_| "FLINT_PG_INCLUDE must name Postgres's headers; scripts/cargo sets it")?;
    bindgen::builder()
        .header("bindings.h")
        .clang_arg(format!("-I{include}"))
        .allowlist_type(TYPES.join("|"))
        .allowlist_var(CONSTANTS.join("|"))
        .prepend_enum_name(false)
        .generate_cstr(true)
        .generate_comments(false)
        .layout_tests(false)
        .derive_debug(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("sys.rs"))?;
    Ok(())
}
