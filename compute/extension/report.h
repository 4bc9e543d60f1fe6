/*
 * report.h
 *	  What a compute tells its agent.
 */
#ifndef FLINT_REPORT_H
#define FLINT_REPORT_H

#include "access/xlogdefs.h"

typedef struct Lag
{
	bool		is_stale;		/* then nothing else is known */
	uint64		bytes;
	double		seconds;
} Lag;

extern void report_install(void);
extern void report_start(void);
extern void report_waiting_read(XLogRecPtr lsn);
extern void report_write(bool is_warming);
extern Lag	report_lag(void);

#endif
