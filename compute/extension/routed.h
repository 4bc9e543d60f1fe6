/*
 * routed.h
 *	  What a router has said about this session.
 */
#ifndef FLINT_ROUTED_H
#define FLINT_ROUTED_H

extern bool routed_is_verified;

/* The session belongs to a pool, and serves many clients in turn. */
extern bool routed_is_pooled;

/* The client asked for a replica. */
extern bool routed_is_reader;

extern void routed_install(void);

/* In pooled.c.  Called once, as such a session logs in. */
extern void pooled_begin(void);

#endif
