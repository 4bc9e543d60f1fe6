/*
 * relations.h
 *	  The sizes of relations, and which of them are on the local disk.
 */
#ifndef FLINT_RELATIONS_H
#define FLINT_RELATIONS_H

#include "common/relpath.h"
#include "storage/block.h"
#include "storage/relfilelocator.h"

#define NO_FORK InvalidBlockNumber

typedef struct RelationState
{
	RelFileLocator locator;
	BlockNumber sizes[MAX_FORKNUM + 1]; /* of the forks in remote storage */
	bool		has_local_file; /* the main fork, so it is unlogged */
	bool		changed;		/* storage may have other sizes */
} RelationState;

extern void relations_install(void);
extern void relations_start(void);

extern RelationState relation_state(RelFileLocator locator);
extern bool relation_state_if_known(RelFileLocator locator, RelationState *copy);
extern bool relation_has_local_file(RelFileLocator locator);
extern void relation_note_local_file(RelFileLocator locator);
extern void relation_grow(RelFileLocator locator, ForkNumber fork, BlockNumber size);
extern void relation_shrink(RelFileLocator locator, ForkNumber fork, BlockNumber size);
extern void relation_forget(RelFileLocator locator);
extern void relations_forget_database(Oid database);
extern bool relations_any_changed(Oid database, Oid tablespace);

#endif
