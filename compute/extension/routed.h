/*
 * routed.h
 *	  What a router has said about this session.
 */
#ifndef FLINT_ROUTED_H
#define FLINT_ROUTED_H

extern bool routed_is_verified;

/* The session belongs to a pool, and serves many clients in turn. */
extern bool routed_is_pooled;

/* The session only checks the login of a pooled client. */
extern bool routed_is_trial;

/* The client asked for a replica. */
extern bool routed_is_reader;

extern void routed_install(void);

/* In pooled.c.  A login calls the one that is for its kind of session. */
extern void pooled_begin(void);
extern void pooled_report_login(void);

#endif
