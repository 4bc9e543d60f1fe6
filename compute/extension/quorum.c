/*
 * quorum.c
 *	  How far the safekeepers have the primary's WAL, and waiting for that.
 *
 * A commit waits after it is flushed locally and before anyone can see it.
 * The wait ends with the quorum or with the server, and in no other way: the
 * commit can neither be undone nor shown.  Other waits, such as that of
 * CHECKPOINT, do not hold interrupts and can be cancelled.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/wait_event.h"

#include "quorum.h"
#include "shared.h"

typedef struct Quorum
{
	pg_atomic_uint64 lsn;		/* 0 until an epoch begins; only rises */
	pg_atomic_uint32 pusher;	/* its ProcNumber */

	/* By ProcNumber: the LSN that the backend waits for, or 0 */
	pg_atomic_uint64 awaited[FLEXIBLE_ARRAY_MEMBER];
} Quorum;

static Quorum *quorum;
static uint32 wait_event;

void
quorum_request_memory(void)
{
	shared_request("flint quorum",
				   offsetof(Quorum, awaited) + MaxBackends * sizeof(pg_atomic_uint64),
				   &quorum);
}

void
quorum_start(void)
{
	pg_atomic_init_u32(&quorum->pusher, INVALID_PROC_NUMBER);
	wait_event = WaitEventExtensionNew("FlintQuorum");
}

XLogRecPtr
quorum_lsn(void)
{
	return pg_atomic_read_u64(&quorum->lsn);
}

void
quorum_register_pusher(void)
{
	pg_atomic_write_membarrier_u32(&quorum->pusher, MyProcNumber);
}

void
quorum_wake_pusher(void)
{
	ProcNumber	pusher = pg_atomic_read_u32(&quorum->pusher);

	if (pusher != INVALID_PROC_NUMBER)
		SetLatch(&GetPGProcByNumber(pusher)->procLatch);
}

/*
 * A waiter writes its LSN and then reads ours; we write ours and then read
 * its.  With a barrier on both sides, at least one of us sees the other.
 */
void
quorum_advance(XLogRecPtr lsn)
{
	pg_atomic_write_membarrier_u64(&quorum->lsn, lsn);
	for (ProcNumber backend = 0; backend < MaxBackends; backend++)
	{
		XLogRecPtr	awaited = pg_atomic_read_u64(&quorum->awaited[backend]);

		if (awaited != InvalidXLogRecPtr && awaited <= lsn)
			SetLatch(&GetPGProcByNumber(backend)->procLatch);
	}
}

/* Sleeps until the latch is set.  The caller then looks at its condition again. */
void
quorum_sleep(void)
{
	CommandDest client = whereToSendOutput;

	/* If another process crashes, the client must not hear of a rollback. */
	whereToSendOutput = DestNone;
	if (WaitLatch(MyLatch, WL_LATCH_SET | WL_POSTMASTER_DEATH, -1, wait_event) & WL_POSTMASTER_DEATH)
		_exit(2);				/* see shared_exit_if_postmaster_died() */
	ResetLatch(MyLatch);
	whereToSendOutput = client;
}

static void
wait_for_quorum(XLogRecPtr lsn)
{
	pg_atomic_uint64 *awaited = &quorum->awaited[MyProcNumber];

	Assert(MyProcNumber >= 0 && MyProcNumber < MaxBackends);

	while (quorum_lsn() < lsn)
	{
		quorum_wake_pusher();
		CHECK_FOR_INTERRUPTS();
		pg_atomic_write_membarrier_u64(awaited, lsn);
		if (quorum_lsn() < lsn)
			quorum_sleep();
		pg_atomic_write_u64(awaited, InvalidXLogRecPtr);
	}
}

/* Until an epoch begins, all that a server has came from the safekeepers. */
static XLogRecPtr
durable_lsn(void)
{
	XLogRecPtr	lsn = quorum_lsn();

	return lsn != InvalidXLogRecPtr ? lsn : PG_UINT64_MAX;
}

void
quorum_install(void)
{
	wal_durability_wait_hook = wait_for_quorum;
	wal_durable_lsn_hook = durable_lsn;
}
