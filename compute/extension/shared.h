/*
 * shared.h
 *	  What the processes of a compute share: memory, folders and a postmaster.
 */
#ifndef FLINT_SHARED_H
#define FLINT_SHARED_H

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
extern void shared_make_directory(const char *path);
extern void shared_exit_if_postmaster_died(void);
extern void shared_check_writeback(int fd, off_t offset, const char *path);

#endif
