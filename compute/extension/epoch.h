/*
 * epoch.h
 *	  A compute's right to write: how it gets it, and what happens when it ends.
 */
#ifndef FLINT_EPOCH_H
#define FLINT_EPOCH_H

#include "access/xlogdefs.h"

extern void epoch_install(void);
extern void epoch_begin(uint64 number, XLogRecPtr start);

/* Returns the epoch in which this primary writes, or 0 on a replica. */
extern uint64 epoch_current(void);

pg_noreturn extern void epoch_stop_fenced(const char *detail);

#endif
