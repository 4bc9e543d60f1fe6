/*
 * throttle.h
 *	  Holding writers back when storage is behind or full.
 */
#ifndef FLINT_THROTTLE_H
#define FLINT_THROTTLE_H

#include "access/xlogdefs.h"

/* As the push protocol has it */
typedef struct FullDisk
{
	uint32		role;			/* 0 for none, 1 safekeeper, 2 page server */
	uint32		id;
} FullDisk;

extern int	flint_disk_reserve_mb;

extern void throttle_define_settings(void);
extern void throttle_request_memory(void);
extern void throttle_start(void);
extern void throttle_install(void);

extern void throttle_note_ingested(XLogRecPtr lsn);
extern void throttle_note_storage(FullDisk full);
extern void throttle_check_own_disk(void);

#endif
