/*
 * orphans.h
 *	  Dropping the relations whose transactions died with an earlier primary.
 */
#ifndef FLINT_ORPHANS_H
#define FLINT_ORPHANS_H

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

extern void orphans_drop(List *arguments, StringInfo result);

#endif
