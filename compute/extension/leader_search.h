/*
 * leader_search.h
 *	  Finding out whether a silent safekeeper has been replaced as the leader.
 */
#ifndef FLINT_LEADER_SEARCH_H
#define FLINT_LEADER_SEARCH_H

#include "wire.h"

extern void leader_search_expect_answer(int within_ms);
extern void leader_search_note_answer(void);
extern long leader_search_due_in_ms(void);
extern bool leader_search_if_due(Wire *current, unsigned *leader);

#endif
