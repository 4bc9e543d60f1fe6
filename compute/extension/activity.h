/*
 * activity.h
 *	  How busy the compute is, and for how long it has been idle.
 */
#ifndef FLINT_ACTIVITY_H
#define FLINT_ACTIVITY_H

#include "lib/stringinfo.h"

extern void activity_install(void);
extern void activity_request_memory(void);
extern void activity_note_login(void);

/* The janitor calls these. */
extern bool activity_sample(void);
extern void activity_report(StringInfo json);
extern void activity_close_if_asked(void);

#endif
