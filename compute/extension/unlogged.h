/*
 * unlogged.h
 *	  Unlogged relations across a clean restart.
 */
#ifndef FLINT_UNLOGGED_H
#define FLINT_UNLOGGED_H

#include "lib/stringinfo.h"
#include "storage/relfilelocator.h"

extern void unlogged_read_list(StringInfo stop);
extern void unlogged_request_memory(void);

extern bool unlogged_awaits_fetch(RelFileLocator locator, ForkNumber fork, bool *fork_exists);
extern bool unlogged_fetch(RelFileLocator locator);
extern void unlogged_fetch_all(void);
extern void unlogged_forget(RelFileLocator locator);
extern void unlogged_forget_database(Oid database);
extern int64 unlogged_bytes_to_fetch(Oid database, Oid tablespace);

extern void unlogged_log_all(StringInfo stop);

#endif
