/*
 * hold_rules.h
 *	  Which pages have state that storage cannot rebuild from WAL.
 */
#ifndef FLINT_HOLD_RULES_H
#define FLINT_HOLD_RULES_H

#include "common/relpath.h"
#include "storage/bufpage.h"

extern bool page_is_sequence(const PageData *page);
extern bool page_must_be_held(ForkNumber fork, const PageData *page);

#endif
