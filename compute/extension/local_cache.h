/*
 * local_cache.h
 *	  Pages kept on the compute's disk after they leave shared buffers.
 */
#ifndef FLINT_LOCAL_CACHE_H
#define FLINT_LOCAL_CACHE_H

#include "storage/buf_internals.h"

#include "flint.h"

#define LOCAL_CACHE_FILE FLINT_DIR "/cache"

extern void local_cache_install(void);
extern void local_cache_start(void);

extern bool local_cache_contains(const BufferTag *tag);
extern bool local_cache_prefetch(const BufferTag *tag);
extern int	local_cache_read(const BufferTag *first, void **pages, int count);
extern void local_cache_write(const BufferTag *first, const void *const *pages, int count);

/* "end" may be InvalidBlockNumber. */
extern void local_cache_forget(RelFileLocator locator, ForkNumber fork,
							   BlockNumber first, BlockNumber end);
extern void local_cache_forget_database(Oid database);
extern void local_cache_clear(void);

extern void local_cache_resize(void);
extern uint32 local_cache_capacity(void);
extern Size local_cache_capacity_max(void);
extern int	local_cache_list(BufferTag *tags, int count_max);

/* admission.c */
extern void admission_install(void);
extern bool admission_note_fetch(const BufferTag *first, int count, BlockNumber fork_size);

#endif
