/*
 * janitor.h
 *	  The background worker that looks after the compute's disk.
 */
#ifndef FLINT_JANITOR_H
#define FLINT_JANITOR_H

extern void janitor_install(void);

pg_noreturn extern PGDLLEXPORT void flint_janitor_main(Datum argument);

#endif
