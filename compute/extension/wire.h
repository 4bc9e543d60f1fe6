/*
 * wire.h
 *	  A connection that carries the frames of docs/protocols.md.
 *
 * Nothing here allocates from a memory context or raises an error by itself,
 * so it can be used in a critical section.  A call that returns false has
 * closed the connection and left the reason in wire->error.  Every wait ends
 * in that way if the server leaves the node map.
 */
#ifndef FLINT_WIRE_H
#define FLINT_WIRE_H

#include "node_map.h"
#include "tls.h"

#ifdef WORDS_BIGENDIAN
#error "messages are sent as packed structs, and the protocols are little-endian"
#endif

#define WIRE_TAG_ERROR 'E'

typedef enum WireErrorCode
{
	WIRE_RETRY = 1,
	WIRE_FENCED = 2,
	WIRE_REFUSED = 3,
	WIRE_FAILED = 4,
} WireErrorCode;

typedef struct Wire
{
	const char *magic;			/* four characters that name the protocol */
	uint32		version;
	NodePort	port;
	int			timeout_ms;		/* for one call to make no progress */
	void		(*while_waiting) (void);	/* may raise an error */

	bool		connected;
	bool		has_timed_out;	/* since the last wire_connect() */
	int			socket;
	Tls		   *tls;			/* or NULL */
	uint64		epoch;			/* as given in the hello */
	char		address[NODE_ADDRESS_BYTES];
	char		error[1024];

	/* The buffer is big enough for a reply with one page to arrive in one system call */
	char		input[BLCKSZ + 64];
	int			input_start;
	int			input_end;
} Wire;

extern bool wire_connect(Wire *wire, unsigned choice);
extern bool wire_is_usable(Wire *wire);
extern void wire_close(Wire *wire);
extern bool wire_fail(Wire *wire, const char *format,...) pg_attribute_printf(2, 3);
extern bool wire_send(Wire *wire, char tag, const void *head, Size head_bytes,
					  const void *tail, Size tail_bytes);
extern bool wire_has_input(Wire *wire);
extern bool wire_receive_header(Wire *wire, char *tag, uint32 *body_bytes);
extern bool wire_receive(Wire *wire, void *into, Size bytes);
extern WireErrorCode wire_receive_error(Wire *wire, uint32 body_bytes);

#endif
