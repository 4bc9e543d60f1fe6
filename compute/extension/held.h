/*
 * held.h
 *	  Pages that stay on the primary's disk while storage cannot rebuild them.
 */
#ifndef FLINT_HELD_H
#define FLINT_HELD_H

#include "storage/buf_internals.h"

extern void held_install(void);
extern void held_start(void);

extern void held_write(const BufferTag *tag, const void *page);
extern bool held_read(const BufferTag *tag, void *page);
extern void held_release(const BufferTag *tag);
extern void held_truncate(RelFileLocator locator, ForkNumber fork, BlockNumber size);
extern void held_forget_database(Oid database);
extern void held_visit_first_pages(void (*visit) (RelFileLocator locator, Page page));
extern void held_sweep(void (*between_pages) (void));

/* hold_rules.c */
extern bool page_is_sequence(const PageData *page);
extern bool page_must_be_held(ForkNumber fork, const PageData *page);

#endif
