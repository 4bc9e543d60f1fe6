/*
 * throttle.h
 *	  Holding writers back when storage is behind or full.
 */
#ifndef FLINT_THROTTLE_H
#define FLINT_THROTTLE_H

#include "access/xlogdefs.h"

extern void throttle_start(void);
extern void throttle_install(void);
extern void throttle_note_ingested(XLogRecPtr lsn);
extern bool throttle_has_room(void);

#endif
