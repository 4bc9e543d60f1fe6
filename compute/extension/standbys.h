/*
 * standbys.h
 *	  The standbys of the branch, as rows of pg_stat_replication.
 */
#ifndef FLINT_STANDBYS_H
#define FLINT_STANDBYS_H

#include "access/transam.h"
#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

#define STANDBYS_MAX 128

/* One standby, laid out as in the push protocol */
typedef struct Standby
{
	int32		id;				/* above every process id */
	uint16		port;
	uint16		is_catching_up;
	TimestampTz started_at;
	TimestampTz replied_at;
	FullTransactionId xmin;
	XLogRecPtr	lsns[4];		/* sent, written, flushed and replayed */
	TimeOffset	lags[3];		/* of the last three, or -1 */
	char		name[NAMEDATALEN];
	char		address[48];
} Standby;

extern void standbys_install(void);
extern void standbys_set(const Standby *all, int count);

#endif
