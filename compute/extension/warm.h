/*
 * warm.h
 *	  Warming one compute's caches from another's list of pages.
 */
#ifndef FLINT_WARM_H
#define FLINT_WARM_H

extern void warm_write_list_if_asked(void);
extern bool warm_continue(void);
extern PGDLLEXPORT void flint_warmer_main(Datum argument);

#endif
