//! The resource managers and record types of this release, under `pg_waldump`'s names.

use super::{Record, WalError};
use crate::sys::*;

/// A resource manager's name, and the info code and name of each of its record types.
#[rustfmt::skip]
fn rmgr(id: u32) -> Option<(&'static str, &'static [(u32, &'static str)])> {
    Some(match id {
        RM_XLOG_ID => ("XLOG", &[
            (XLOG_CHECKPOINT_SHUTDOWN, "CHECKPOINT_SHUTDOWN"),
            (XLOG_CHECKPOINT_ONLINE, "CHECKPOINT_ONLINE"),
            (XLOG_NOOP, "NOOP"),
            (XLOG_NEXTOID, "NEXTOID"),
            (XLOG_SWITCH, "SWITCH"),
            (XLOG_BACKUP_END, "BACKUP_END"),
            (XLOG_PARAMETER_CHANGE, "PARAMETER_CHANGE"),
            (XLOG_RESTORE_POINT, "RESTORE_POINT"),
            (XLOG_FPW_CHANGE, "FPW_CHANGE"),
            (XLOG_END_OF_RECOVERY, "END_OF_RECOVERY"),
            (XLOG_FPI_FOR_HINT, "FPI_FOR_HINT"),
            (XLOG_FPI, "FPI"),
            (XLOG_OVERWRITE_CONTRECORD, "OVERWRITE_CONTRECORD"),
            (XLOG_CHECKPOINT_REDO, "CHECKPOINT_REDO"),
        ]),
        RM_XACT_ID => ("Transaction", &[
            (XLOG_XACT_COMMIT, "COMMIT"),
            (XLOG_XACT_PREPARE, "PREPARE"),
            (XLOG_XACT_ABORT, "ABORT"),
            (XLOG_XACT_COMMIT_PREPARED, "COMMIT_PREPARED"),
            (XLOG_XACT_ABORT_PREPARED, "ABORT_PREPARED"),
            (XLOG_XACT_ASSIGNMENT, "ASSIGNMENT"),
            (XLOG_XACT_INVALIDATIONS, "INVALIDATION"),
        ]),
        RM_SMGR_ID => ("Storage", &[
            (XLOG_SMGR_CREATE, "CREATE"),
            (XLOG_SMGR_TRUNCATE, "TRUNCATE"),
        ]),
        RM_CLOG_ID => ("CLOG", &[
            (CLOG_ZEROPAGE, "ZEROPAGE"),
            (CLOG_TRUNCATE, "TRUNCATE"),
        ]),
        RM_DBASE_ID => ("Database", &[
            (XLOG_DBASE_CREATE_FILE_COPY, "CREATE_FILE_COPY"),
            (XLOG_DBASE_CREATE_WAL_LOG, "CREATE_WAL_LOG"),
            (XLOG_DBASE_DROP, "DROP"),
        ]),
        RM_TBLSPC_ID => ("Tablespace", &[
            (XLOG_TBLSPC_CREATE, "CREATE"),
            (XLOG_TBLSPC_DROP, "DROP"),
        ]),
        RM_MULTIXACT_ID => ("MultiXact", &[
            (XLOG_MULTIXACT_ZERO_OFF_PAGE, "ZERO_OFF_PAGE"),
            (XLOG_MULTIXACT_ZERO_MEM_PAGE, "ZERO_MEM_PAGE"),
            (XLOG_MULTIXACT_CREATE_ID, "CREATE_ID"),
            (XLOG_MULTIXACT_TRUNCATE_ID, "TRUNCATE_ID"),
        ]),
        RM_RELMAP_ID => ("RelMap", &[(XLOG_RELMAP_UPDATE, "UPDATE")]),
        RM_STANDBY_ID => ("Standby", &[
            (XLOG_STANDBY_LOCK, "LOCK"),
            (XLOG_RUNNING_XACTS, "RUNNING_XACTS"),
            (XLOG_INVALIDATIONS, "INVALIDATIONS"),
        ]),
        RM_HEAP2_ID => ("Heap2", &[
            (XLOG_HEAP2_REWRITE, "REWRITE"),
            (XLOG_HEAP2_PRUNE_ON_ACCESS, "PRUNE_ON_ACCESS"),
            (XLOG_HEAP2_PRUNE_VACUUM_SCAN, "PRUNE_VACUUM_SCAN"),
            (XLOG_HEAP2_PRUNE_VACUUM_CLEANUP, "PRUNE_VACUUM_CLEANUP"),
            (XLOG_HEAP2_VISIBLE, "VISIBLE"),
            (XLOG_HEAP2_MULTI_INSERT, "MULTI_INSERT"),
            (XLOG_HEAP2_MULTI_INSERT | XLOG_HEAP_INIT_PAGE, "MULTI_INSERT+INIT"),
            (XLOG_HEAP2_LOCK_UPDATED, "LOCK_UPDATED"),
            (XLOG_HEAP2_NEW_CID, "NEW_CID"),
        ]),
        RM_HEAP_ID => ("Heap", &[
            (XLOG_HEAP_INSERT, "INSERT"),
            (XLOG_HEAP_INSERT | XLOG_HEAP_INIT_PAGE, "INSERT+INIT"),
            (XLOG_HEAP_DELETE, "DELETE"),
            (XLOG_HEAP_UPDATE, "UPDATE"),
            (XLOG_HEAP_UPDATE | XLOG_HEAP_INIT_PAGE, "UPDATE+INIT"),
            (XLOG_HEAP_TRUNCATE, "TRUNCATE"),
            (XLOG_HEAP_HOT_UPDATE, "HOT_UPDATE"),
            (XLOG_HEAP_HOT_UPDATE | XLOG_HEAP_INIT_PAGE, "HOT_UPDATE+INIT"),
            (XLOG_HEAP_CONFIRM, "HEAP_CONFIRM"),
            (XLOG_HEAP_LOCK, "LOCK"),
            (XLOG_HEAP_INPLACE, "INPLACE"),
        ]),
        RM_BTREE_ID => ("Btree", &[
            (XLOG_BTREE_INSERT_LEAF, "INSERT_LEAF"),
            (XLOG_BTREE_INSERT_UPPER, "INSERT_UPPER"),
            (XLOG_BTREE_INSERT_META, "INSERT_META"),
            (XLOG_BTREE_SPLIT_L, "SPLIT_L"),
            (XLOG_BTREE_SPLIT_R, "SPLIT_R"),
            (XLOG_BTREE_INSERT_POST, "INSERT_POST"),
            (XLOG_BTREE_DEDUP, "DEDUP"),
            (XLOG_BTREE_DELETE, "DELETE"),
            (XLOG_BTREE_UNLINK_PAGE, "UNLINK_PAGE"),
            (XLOG_BTREE_UNLINK_PAGE_META, "UNLINK_PAGE_META"),
            (XLOG_BTREE_NEWROOT, "NEWROOT"),
            (XLOG_BTREE_MARK_PAGE_HALFDEAD, "MARK_PAGE_HALFDEAD"),
            (XLOG_BTREE_VACUUM, "VACUUM"),
            (XLOG_BTREE_REUSE_PAGE, "REUSE_PAGE"),
            (XLOG_BTREE_META_CLEANUP, "META_CLEANUP"),
        ]),
        RM_HASH_ID => ("Hash", &[
            (XLOG_HASH_INIT_META_PAGE, "INIT_META_PAGE"),
            (XLOG_HASH_INIT_BITMAP_PAGE, "INIT_BITMAP_PAGE"),
            (XLOG_HASH_INSERT, "INSERT"),
            (XLOG_HASH_ADD_OVFL_PAGE, "ADD_OVFL_PAGE"),
            (XLOG_HASH_SPLIT_ALLOCATE_PAGE, "SPLIT_ALLOCATE_PAGE"),
            (XLOG_HASH_SPLIT_PAGE, "SPLIT_PAGE"),
            (XLOG_HASH_SPLIT_COMPLETE, "SPLIT_COMPLETE"),
            (XLOG_HASH_MOVE_PAGE_CONTENTS, "MOVE_PAGE_CONTENTS"),
            (XLOG_HASH_SQUEEZE_PAGE, "SQUEEZE_PAGE"),
            (XLOG_HASH_DELETE, "DELETE"),
            (XLOG_HASH_SPLIT_CLEANUP, "SPLIT_CLEANUP"),
            (XLOG_HASH_UPDATE_META_PAGE, "UPDATE_META_PAGE"),
            (XLOG_HASH_VACUUM_ONE_PAGE, "VACUUM_ONE_PAGE"),
        ]),
        RM_GIN_ID => ("Gin", &[
            (XLOG_GIN_CREATE_PTREE, "CREATE_PTREE"),
            (XLOG_GIN_INSERT, "INSERT"),
            (XLOG_GIN_SPLIT, "SPLIT"),
            (XLOG_GIN_VACUUM_PAGE, "VACUUM_PAGE"),
            (XLOG_GIN_VACUUM_DATA_LEAF_PAGE, "VACUUM_DATA_LEAF_PAGE"),
            (XLOG_GIN_DELETE_PAGE, "DELETE_PAGE"),
            (XLOG_GIN_UPDATE_META_PAGE, "UPDATE_META_PAGE"),
            (XLOG_GIN_INSERT_LISTPAGE, "INSERT_LISTPAGE"),
            (XLOG_GIN_DELETE_LISTPAGE, "DELETE_LISTPAGE"),
        ]),
        RM_GIST_ID => ("Gist", &[
            (XLOG_GIST_PAGE_UPDATE, "PAGE_UPDATE"),
            (XLOG_GIST_DELETE, "DELETE"),
            (XLOG_GIST_PAGE_REUSE, "PAGE_REUSE"),
            (XLOG_GIST_PAGE_SPLIT, "PAGE_SPLIT"),
            (XLOG_GIST_PAGE_DELETE, "PAGE_DELETE"),
            (XLOG_GIST_ASSIGN_LSN, "ASSIGN_LSN"),
        ]),
        RM_SEQ_ID => ("Sequence", &[(XLOG_SEQ_LOG, "LOG")]),
        RM_SPGIST_ID => ("SPGist", &[
            (XLOG_SPGIST_ADD_LEAF, "ADD_LEAF"),
            (XLOG_SPGIST_MOVE_LEAFS, "MOVE_LEAFS"),
            (XLOG_SPGIST_ADD_NODE, "ADD_NODE"),
            (XLOG_SPGIST_SPLIT_TUPLE, "SPLIT_TUPLE"),
            (XLOG_SPGIST_PICKSPLIT, "PICKSPLIT"),
            (XLOG_SPGIST_VACUUM_LEAF, "VACUUM_LEAF"),
            (XLOG_SPGIST_VACUUM_ROOT, "VACUUM_ROOT"),
            (XLOG_SPGIST_VACUUM_REDIRECT, "VACUUM_REDIRECT"),
        ]),
        RM_BRIN_ID => ("BRIN", &[
            (XLOG_BRIN_CREATE_INDEX, "CREATE_INDEX"),
            (XLOG_BRIN_INSERT, "INSERT"),
            (XLOG_BRIN_INSERT | XLOG_BRIN_INIT_PAGE, "INSERT+INIT"),
            (XLOG_BRIN_UPDATE, "UPDATE"),
            (XLOG_BRIN_UPDATE | XLOG_BRIN_INIT_PAGE, "UPDATE+INIT"),
            (XLOG_BRIN_SAMEPAGE_UPDATE, "SAMEPAGE_UPDATE"),
            (XLOG_BRIN_REVMAP_EXTEND, "REVMAP_EXTEND"),
            (XLOG_BRIN_DESUMMARIZE, "DESUMMARIZE"),
        ]),
        RM_COMMIT_TS_ID => ("CommitTs", &[
            (COMMIT_TS_ZEROPAGE, "ZEROPAGE"),
            (COMMIT_TS_TRUNCATE, "TRUNCATE"),
        ]),
        RM_REPLORIGIN_ID => ("ReplicationOrigin", &[
            (XLOG_REPLORIGIN_SET, "SET"),
            (XLOG_REPLORIGIN_DROP, "DROP"),
        ]),
        RM_GENERIC_ID => ("Generic", &[(0, "Generic")]),
        RM_LOGICALMSG_ID => ("LogicalMessage", &[(XLOG_LOGICAL_MESSAGE, "MESSAGE")]),
        _ => return None,
    })
}

/// A type of record that this release can write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordType {
    pub rmgr: &'static str,
    pub name: &'static str,
}

impl Record {
    /// Fails for an extension's resource manager and for an unknown info code.
    pub fn record_type(&self) -> Result<RecordType, WalError> {
        let (id, info) = (u32::from(self.rmgr_id()), u32::from(self.info()));
        let unknown = |what| WalError::new(self.start(), format!("unknown {what}"));
        let (rmgr, types) = rmgr(id).ok_or_else(|| unknown(format!("resource manager {id}")))?;
        // Only some bits of `xl_info` tell the record's type.
        let code = match id {
            RM_XACT_ID => info & XLOG_XACT_OPMASK,
            RM_GENERIC_ID => 0,
            _ => info,
        };
        match types.iter().find(|(known, _)| *known == code) {
            Some((_, name)) => Ok(RecordType { rmgr, name }),
            None => Err(unknown(format!("{rmgr} record type {info:#04x}"))),
        }
    }
}
