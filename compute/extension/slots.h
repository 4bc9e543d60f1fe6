/*
 * slots.h
 *	  Replication slots that outlive their primary.
 */
#ifndef FLINT_SLOTS_H
#define FLINT_SLOTS_H

extern void slots_install(void);
extern void slots_restore(void);
extern void slots_stop_logging(void);

#endif
