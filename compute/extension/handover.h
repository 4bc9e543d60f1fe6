/*
 * handover.h
 *	  What one primary leaves for the next, and when.
 */
#ifndef FLINT_HANDOVER_H
#define FLINT_HANDOVER_H

extern void handover_read_clean_stop(void);
extern void handover_install(void);

#endif
