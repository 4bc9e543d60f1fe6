/*
 * feedback.h
 *	  Holding vacuum back for the standbys.
 */
#ifndef FLINT_FEEDBACK_H
#define FLINT_FEEDBACK_H

#include "access/transam.h"

extern void feedback_install(void);
extern char *feedback_oldest_standby(uint64 *age);

/* Only the pusher calls these. */
extern void feedback_join(void);
extern void feedback_note_connection(void);
extern void feedback_note_standby(const char *name);
extern void feedback_apply(FullTransactionId xmin, FullTransactionId catalog_xmin);

#endif
