/*
 * branch_end.h
 *	  Asking the safekeepers' leader where the branch ends.
 */
#ifndef FLINT_BRANCH_END_H
#define FLINT_BRANCH_END_H

#include "access/xlogdefs.h"

typedef struct BranchEnd
{
	uint64		epoch;
	XLogRecPtr	lsn;			/* the end of the last whole record that a quorum has */
} BranchEnd;

extern void branch_end_install(void);
extern void branch_end_start(void);

/* Returns the end as of some time after the call began.  Only an interrupt ends the wait. */
extern BranchEnd branch_end(void);

#endif
