/*
 * statistics.h
 *	  Cumulative statistics that outlive their primary.
 */
#ifndef FLINT_STATISTICS_H
#define FLINT_STATISTICS_H

extern void statistics_install(void);
extern void statistics_restore(void);
extern void statistics_log_if_due(void);
extern void statistics_log_at_stop(void);

#endif
