/*
 * flint.h
 *	  The extension's settings, what is known from the start bundle, and the
 *	  modules that only flint.c calls.
 */
#ifndef FLINT_H
#define FLINT_H

#include "access/xlogdefs.h"

#define FLINT_ID_BYTES 16

/* The pusher, the janitor and Postgres's logical replication launcher each need a worker slot. */
#define FLINT_WORKERS_NEEDED 3

/* Our files, relative to the data directory */
#define FLINT_DIR "flint"

/* These are fixed in the postmaster and inherited by every process. */
extern uint8 flint_tenant[FLINT_ID_BYTES];
extern uint8 flint_branch[FLINT_ID_BYTES];
extern XLogRecPtr flint_start_lsn;	/* invalid if this is not a compute */

/* Each is in the file that its name begins with. */
extern void alter_system_install(void);
extern void fresh_reads_install(void);
extern void fresh_reads_start(void);
extern void handover_install(void);
extern void handover_read_clean_stop(void);
extern void janitor_install(void);
extern void old_wal_install(void);
extern void port_guard_install(void);
extern void replay_install(void);
extern void signer_install(void);
extern void slru_install(void);
extern void storage_install(void);

#endif
