/*
 * shared.h
 *	  What the processes of a compute share: memory, folders and a postmaster.
 */
#ifndef FLINT_SHARED_H
#define FLINT_SHARED_H

#include "common/hashfn.h"
#include "nodes/pg_list.h"
#include "storage/buf_internals.h"
#include "storage/lwlock.h"
#include "storage/spin.h"

#define SHARED_TEXT_BYTES 320

/* A line that one process sets and others read.  A longer one is cut short. */
typedef struct SharedText
{
	slock_t		lock;			/* free in zeroed memory, on every platform */
	char		text[SHARED_TEXT_BYTES];
} SharedText;

extern void shared_text_set(SharedText *shared, const char *text);
extern char *shared_text_get(SharedText *shared);

/*
 * Asks for shared memory, all zeros, whose address shared_attach() will store
 * in *pointer.  Pages that are never touched cost nothing.
 */
extern void shared_request(const char *name, Size size, void *pointer);
extern void shared_request_locks(const char *name, int count, LWLockPadded **locks);
extern void shared_reserve(void);
extern void shared_attach(void);
pg_noreturn extern void shared_fail_on_file(int level, const char *action, const char *path);
extern void shared_make_directory(const char *path);
extern List *shared_oids_in(const char *folder);
extern void shared_exit_if_postmaster_died(void);
extern void shared_check_writeback(int fd, off_t offset, const char *path);

/* Hashes for the tables in shared memory */
static inline uint32
hash_relation(RelFileLocator locator)
{
	return murmurhash32(locator.relNumber + murmurhash32(locator.dbOid));
}

/* The hash leaves out the block number, so a caller can give adjacent blocks adjacent entries. */
static inline uint32
hash_fork(const BufferTag *tag)
{
	return murmurhash32(hash_relation(BufTagGetRelFileLocator(tag)) + BufTagGetForkNum(tag));
}

#endif
