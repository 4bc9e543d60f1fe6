/*
 * quorum.h
 *	  How far the safekeepers have the primary's WAL, and waiting for that.
 */
#ifndef FLINT_QUORUM_H
#define FLINT_QUORUM_H

#include "access/xlogdefs.h"

extern void quorum_request_memory(void);
extern void quorum_start(void);
extern void quorum_install(void);

extern XLogRecPtr quorum_lsn(void);
extern void quorum_wake_pusher(void);
extern void quorum_sleep(void);

extern void quorum_register_pusher(void);
extern void quorum_advance(XLogRecPtr lsn);

#endif
