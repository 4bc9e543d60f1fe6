/*
 * tag_hash.h
 *	  Hashes for the tables in shared memory.
 */
#ifndef FLINT_TAG_HASH_H
#define FLINT_TAG_HASH_H

#include "common/hashfn.h"
#include "storage/buf_internals.h"

static inline uint32
hash_relation(RelFileLocator locator)
{
	return murmurhash32(locator.relNumber + murmurhash32(locator.dbOid));
}

/* Leaves out the block, so that a caller can give neighbours neighbouring entries. */
static inline uint32
hash_fork(const BufferTag *tag)
{
	return murmurhash32(hash_relation(BufTagGetRelFileLocator(tag)) + BufTagGetForkNum(tag));
}

#endif
