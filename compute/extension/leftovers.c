/*
 * leftovers.c
 *	  "postgres --library=flint SHMID PID DATADIR" frees the shared memory of a
 *	  postmaster that was killed.
 *
 * Stock Postgres does that when it next starts in the same data directory,
 * which a compute never does.  So the agent runs this, once no process is
 * attached to the System V segment SHMID.
 */
#include "postgres.h"

#include <sys/shm.h>
#include <sys/stat.h>

#include "storage/dsm.h"
#include "storage/pg_shmem.h"

PGDLLEXPORT void _PG_main(int argc, char *argv[]);

void
_PG_main(int argc, char *argv[])
{
	PGShmemHeader *header;
	struct stat dir;

	if (argc != 5)
		ereport(FATAL, errmsg("usage: postgres --library=flint SHMID PID DATADIR"));
	if ((header = shmat(atoi(argv[2]), NULL, SHM_RDONLY)) == (void *) -1)
		ereport(FATAL, errmsg("could not attach to shared memory segment %s: %m", argv[2]));
	if (header->magic != PGShmemMagic || header->creatorPID != atoi(argv[3]))
		return;

	/* Another server may have had the same pid.  The directory tells, unless it was deleted. */
	if (stat(argv[4], &dir) == 0 && (dir.st_dev != header->device || dir.st_ino != header->inode))
		return;

	if (header->dsm_control != DSM_HANDLE_INVALID)
		dsm_cleanup_using_control_segment(header->dsm_control);
	if (shmctl(atoi(argv[2]), IPC_RMID, NULL) != 0)
		ereport(FATAL, errmsg("could not remove shared memory segment %s: %m", argv[2]));
}
