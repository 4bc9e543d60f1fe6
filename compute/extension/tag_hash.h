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

/* The hash leaves out the block number, so a caller can give adjacent blocks adjacent entries. */
static inline uint32
hash_fork(const BufferTag *tag)
{
	return murmurhash32(hash_relation(BufTagGetRelFileLocator(tag)) + BufTagGetForkNum(tag));
}

#endif
