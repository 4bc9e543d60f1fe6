/*
 * epoch.c
 *	  A compute's right to write: how it gets it, and what happens when it ends.
 *
 * The agent takes an epoch from the safekeepers, which fixes where the WAL
 * ends.  A new primary finds its epoch in its settings.  A replica finds it in
 * a file that the agent writes just before asking it to promote.
 */
#include "postgres.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "access/xlogrecovery.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/fd.h"

#include "epoch.h"
#include "quorum.h"
#include "shared.h"
#include "throttle.h"

#define EPOCH_FILE "flint_epoch"
#define FENCED_FILE "flint_fenced"

static pg_atomic_uint64 *epoch;

uint64
epoch_current(void)
{
	return pg_atomic_read_u64(epoch);
}

void
epoch_begin(uint64 number, XLogRecPtr start)
{
	quorum_advance(start);
	throttle_note_ingested(start);
	pg_atomic_write_membarrier_u64(epoch, number);
}

static XLogRecPtr
promotion_lsn(void)
{
	FILE	   *file = AllocateFile(EPOCH_FILE, "r");
	uint64		number;
	uint32		high;
	uint32		low;
	XLogRecPtr	start = InvalidXLogRecPtr;

	if (file == NULL)
		return InvalidXLogRecPtr;
	if (fscanf(file, "%" SCNu64 " %X/%X", &number, &high, &low) == 3)
	{
		start = (uint64) high << 32 | low;
		epoch_begin(number, start);
	}
	FreeFile(file);
	return start;
}

void
epoch_install(void)
{
	shared_request("flint epoch", sizeof(*epoch), &epoch);
	promotion_lsn_hook = promotion_lsn;
}

/*
 * Another primary has taken the branch.  Whatever this one still shows could be
 * part of a history that no longer exists, so stop the whole server.
 */
void
epoch_stop_fenced(const char *detail)
{
	int			fd = BasicOpenFile(FENCED_FILE, O_WRONLY | O_CREAT);

	if (fd >= 0)
		close(fd);
	ereport(LOG,
			errmsg("stopping because this primary is fenced"),
			errdetail_internal("%s", detail));
	kill(PostmasterPid, SIGQUIT);
	_exit(2);
}
