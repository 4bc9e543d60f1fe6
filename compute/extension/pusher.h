/*
 * pusher.h
 *	  The background worker that sends a primary's WAL to the safekeepers.
 */
#ifndef FLINT_PUSHER_H
#define FLINT_PUSHER_H

extern void pusher_show_progress(void);
extern void pusher_install(void);
extern char *pusher_outage(void);

pg_noreturn extern PGDLLEXPORT void flint_pusher_main(Datum argument);

#endif
