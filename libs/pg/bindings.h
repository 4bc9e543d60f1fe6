/*
 * The headers that build.rs takes Postgres's layouts and constants from.
 */
#include "postgres.h"

#include "access/brin_xlog.h"
#include "access/clog.h"
#include "access/commit_ts.h"
#include "access/ginxlog.h"
#include "access/gistxlog.h"
#include "access/hash.h"
#include "access/hash_xlog.h"
#include "access/heapam_xlog.h"
#include "access/htup_details.h"
#include "access/multixact.h"
#include "access/nbtree.h"
#include "access/nbtxlog.h"
#include "access/slru.h"
#include "access/spgxlog.h"
#include "access/twophase_rmgr.h"
#include "access/visibilitymapdefs.h"
#include "access/xact.h"
#include "access/xlog_internal.h"
#include "catalog/catversion.h"
#include "catalog/pg_control.h"
#include "catalog/pg_tablespace_d.h"
#include "catalog/storage_xlog.h"
#include "commands/dbcommands_xlog.h"
#include "commands/sequence.h"
#include "commands/tablespace.h"
#include "replication/message.h"
#include "replication/origin.h"
#include "storage/fsm_internals.h"
#include "storage/lock.h"
#include "storage/standbydefs.h"
#include "utils/relmapper.h"

/* bindgen cannot evaluate a macro with a cast or sizeof in it, but can these. */
#define EXPORT(type, name, value) static const type FLINT_##name = value

EXPORT(uint32, SHORT_PAGE_HEADER, SizeOfXLogShortPHD);
EXPORT(uint32, LONG_PAGE_HEADER, SizeOfXLogLongPHD);
EXPORT(uint32, RECORD_HEADER, SizeOfXLogRecord);
EXPORT(uint32, FIRST_NORMAL_XID, FirstNormalTransactionId);
EXPORT(uint32, FSM_INNER_NODES, NonLeafNodesPerPage);
EXPORT(uint32, FSM_NODES, NodesPerPage);
EXPORT(uint32, PAGE_CONTENTS, MAXALIGN(SizeOfPageHeaderData));
EXPORT(uint32, COMMIT_TS_TRUNCATE_SIZE, SizeOfCommitTsTruncate);
EXPORT(uint32, PAGE_HEADER, SizeOfPageHeaderData);
EXPORT(uint32, TUPLE_HEADER, SizeofHeapTupleHeader);
EXPORT(uint32, TUPLE_XMIN, offsetof(HeapTupleHeaderData, t_choice.t_heap.t_xmin));
EXPORT(uint32, TUPLE_XMAX, offsetof(HeapTupleHeaderData, t_choice.t_heap.t_xmax));
EXPORT(uint32, TUPLE_COMMAND, offsetof(HeapTupleHeaderData, t_choice.t_heap.t_field3));
EXPORT(uint32, HEAP_TUPLES_MAX, MaxHeapTuplesPerPage);
EXPORT(uint32, HEAP_HEADER, SizeOfHeapHeader);
EXPORT(uint32, HEAP_INSERT, SizeOfHeapInsert);
EXPORT(uint32, HEAP_UPDATE, SizeOfHeapUpdate);
EXPORT(uint32, HEAP_DELETE, SizeOfHeapDelete);
EXPORT(uint32, HEAP_LOCK, SizeOfHeapLock);
EXPORT(uint32, HEAP_INPLACE, MinSizeOfHeapInplace);
EXPORT(uint32, HEAP_VISIBLE, SizeOfHeapVisible);
EXPORT(uint32, BTREE_SPLIT, SizeOfBtreeSplit);
