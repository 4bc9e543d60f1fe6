/*
 * oldest_snapshot.h
 *	  An LSN before which a replica has no snapshot, and will have none.
 */
#ifndef FLINT_OLDEST_SNAPSHOT_H
#define FLINT_OLDEST_SNAPSHOT_H

#include "access/xlogdefs.h"

extern void oldest_snapshot_install(void);
extern XLogRecPtr oldest_snapshot_lsn(void);
extern void oldest_snapshot_advance(XLogRecPtr replayed);

#endif
