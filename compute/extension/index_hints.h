/*
 * index_hints.h
 *	  Passing the marks on dead index entries from one compute to others.
 */
#ifndef FLINT_INDEX_HINTS_H
#define FLINT_INDEX_HINTS_H

#include "access/standbyhints.h"

/* A compute remembers up to this many pages whose marks storage does not have. */
#define UNLOGGED_PAGES_MAX 16384

extern void index_hints_install(void);
extern void index_hints_log_if_due(void);
extern void index_hints_wait_for_copies(void);
extern bool index_hints_decode(XLogReaderState *record, IndexPageHints *hints);
extern int	index_hints_list_unlogged(IndexPageHints *list);
extern void index_hints_add(Buffer buffer, const IndexPageHints *hints, bool are_logged);

#endif
