/*
 * wire.c
 *	  A connection that carries the frames of docs/protocols.md.
 *
 * The socket blocks, with a short timeout.  That makes a round trip two system
 * calls, and unlike a wait on the process latch it cannot swallow a wake-up
 * that was meant for the code that called the storage manager.
 */
#include "postgres.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/file_utils.h"
#include "libpq/pqcomm.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

#include "epoch.h"
#include "flint.h"
#include "shared.h"
#include "wire.h"

#define TOKEN_FILE "flint_token"
#define TOKEN_BYTES_MAX 512
#define TAG_HELLO 'H'
#define WAIT_SLICE_MS 50
#define CONNECT_TIMEOUT_MS 2000

typedef struct pg_attribute_packed() FrameHeader
{
	uint32		length;			/* of the tag and the body */
	char		tag;
} FrameHeader;

typedef struct pg_attribute_packed() Hello
{
	char		magic[4];
	uint32		version;
	uint8		tenant[FLINT_ID_BYTES];
	uint8		branch[FLINT_ID_BYTES];
	uint64		epoch;
} Hello;

void
wire_close(Wire *wire)
{
	if (wire->connected)
	{
		tls_close(wire->tls);
		wire->tls = NULL;
		close(wire->socket);
		ReleaseExternalFD();
	}
	wire->connected = false;
	wire->input_start = wire->input_end = 0;
}

bool
wire_fail(Wire *wire, const char *format,...)
{
	va_list		arguments;

	va_start(arguments, format);
	vsnprintf(wire->error, sizeof(wire->error), format, arguments);
	va_end(arguments);
	wire_close(wire);
	return false;
}

/* Is there a connection, to a server that is still in the node map?  Any other is closed. */
bool
wire_is_usable(Wire *wire)
{
	if (wire->connected && node_map_find(wire->port, wire->address) < 0)
		return wire_fail(wire, "it no longer stores the branch");
	return wire->connected;
}

/*
 * A system call has failed with errno.  Returns whether to repeat it.
 * *waiting_since is 0 when the last call made progress.
 */
static bool
should_repeat(Wire *wire, TimestampTz *waiting_since, int timeout_ms)
{
	if (errno == EPROTO && wire->tls)
		return wire_fail(wire, "TLS failed: %s", tls_error());
	if (errno != EINTR && errno != EAGAIN)
		return wire_fail(wire, "%m");
	shared_exit_if_postmaster_died();
	wire->while_waiting();
	if (!wire_is_usable(wire))
		return false;

	if (*waiting_since == 0)
		*waiting_since = GetCurrentTimestamp();
	else if (TimestampDifferenceExceeds(*waiting_since, GetCurrentTimestamp(), timeout_ms))
	{
		wire->has_timed_out = true;
		return wire_fail(wire, "no answer in %d ms", timeout_ms);
	}
	return true;
}

static bool
connect_socket(Wire *wire, const char *ip, const char *port)
{
	const struct addrinfo wanted = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,.ai_socktype = SOCK_STREAM};
	const struct timeval slice = {.tv_usec = WAIT_SLICE_MS * 1000};
	const int	on = 1;
	TimestampTz waiting_since = 0;
	struct addrinfo *parsed;
	SockAddr	peer;

	if (getaddrinfo(ip, port, &wanted, &parsed) != 0)
		return wire_fail(wire, "the agent finds no IP address for that name");
	peer.salen = parsed->ai_addrlen;
	memcpy(&peer.addr, parsed->ai_addr, peer.salen);
	freeaddrinfo(parsed);

	wire->socket = socket(peer.addr.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (wire->socket < 0)
		return wire_fail(wire, "%m");
	wire->connected = true;
	ReserveExternalFD();

	if (setsockopt(wire->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0 ||
		setsockopt(wire->socket, SOL_SOCKET, SO_RCVTIMEO, &slice, sizeof(slice)) != 0 ||
		setsockopt(wire->socket, SOL_SOCKET, SO_SNDTIMEO, &slice, sizeof(slice)) != 0)
		return wire_fail(wire, "%m");

	while (connect(wire->socket, (struct sockaddr *) &peer.addr, peer.salen) != 0 && errno != EISCONN)
	{
		if (errno == EINPROGRESS || errno == EALREADY)
			errno = EAGAIN;
		if (!should_repeat(wire, &waiting_since, CONNECT_TIMEOUT_MS))
			return false;
	}

	if (tls_is_on() && (wire->tls = tls_open(wire->socket)) == NULL)
		return wire_fail(wire, "%m");
	while (wire->tls && tls_handshake(wire->tls) < 0)
		if (!should_repeat(wire, &waiting_since, CONNECT_TIMEOUT_MS))
			return false;
	return true;
}

/* The agent replaces the credential before it expires, so it is read for each connection. */
static ssize_t
read_token(char *token)
{
	int			file = BasicOpenFile(TOKEN_FILE, O_RDONLY | O_CLOEXEC);
	ssize_t		length = file < 0 ? -1 : read(file, token, TOKEN_BYTES_MAX);

	if (file >= 0)
		close(file);
	return length;
}

/* Connects to a server of the node map and sends the hello.  The choice wraps around. */
bool
wire_connect(Wire *wire, unsigned choice)
{
	char		ips[NODE_ADDRESS_BYTES];
	char	   *untried = ips;
	const char *colon;
	char		token[TOKEN_BYTES_MAX];
	ssize_t		token_length;
	Hello		hello = {.version = wire->version, .epoch = epoch_current()};

	wire_close(wire);
	strlcpy(wire->address, node_map_address(wire->port, choice), sizeof(wire->address));
	wire->epoch = hello.epoch;
	wire->has_timed_out = false;
	if ((colon = strrchr(wire->address, ':')) == NULL)
		return wire_fail(wire, "the address is not host:port");

	strlcpy(ips, node_map_ips(wire->port, wire->address), sizeof(ips));
	while (!connect_socket(wire, strsep(&untried, " "), colon + 1))
		if (untried == NULL)
			return false;

	memcpy(hello.magic, wire->magic, sizeof(hello.magic));
	memcpy(hello.tenant, flint_tenant, FLINT_ID_BYTES);
	memcpy(hello.branch, flint_branch, FLINT_ID_BYTES);
	if ((token_length = read_token(token)) < 0)
		return wire_fail(wire, "could not read file \"%s\": %m", TOKEN_FILE);
	return wire_send(wire, TAG_HELLO, &hello, sizeof(hello), token, token_length);
}

/* This works like sendmsg().  Short parts are joined, so that a request is one TLS record. */
static ssize_t
send_some(Wire *wire, const struct msghdr *message)
{
	static char joined[2 * BLCKSZ];
	Size		bytes = 0;

	if (wire->tls == NULL)
		return sendmsg(wire->socket, message, MSG_NOSIGNAL);
	for (int i = 0; i < message->msg_iovlen; i++)
	{
		Size		more = Min(message->msg_iov[i].iov_len, sizeof(joined) - bytes);

		memcpy(joined + bytes, message->msg_iov[i].iov_base, more);
		bytes += more;
	}
	return tls_send(wire->tls, joined, bytes);
}

/* Sends a frame whose body is head followed by tail. */
bool
wire_send(Wire *wire, char tag, const void *head, Size head_bytes,
		  const void *tail, Size tail_bytes)
{
	FrameHeader header = {1 + head_bytes + tail_bytes, tag};
	struct iovec parts[] = {
		{&header, sizeof(header)},
		{unconstify(void *, head), head_bytes},
		{unconstify(void *, tail), tail_bytes},
	};
	struct msghdr message = {.msg_iov = parts, .msg_iovlen = tail_bytes ? 3 : head_bytes ? 2 : 1};
	TimestampTz waiting_since = 0;

	while (message.msg_iovlen > 0)
	{
		ssize_t		sent = send_some(wire, &message);

		if (sent > 0)
		{
			message.msg_iovlen = compute_remaining_iovec(parts, parts, message.msg_iovlen, sent);
			waiting_since = 0;
		}
		else if (!should_repeat(wire, &waiting_since, wire->timeout_ms))
			return false;
	}
	return true;
}

/* Would a receive find something, be it only the end of the connection? */
bool
wire_has_input(Wire *wire)
{
	struct pollfd socket = {.fd = wire->socket, .events = POLLIN};

	return wire->input_start < wire->input_end ||
		(wire->tls && tls_has_input(wire->tls)) || poll(&socket, 1, 0) > 0;
}

bool
wire_receive(Wire *wire, void *into, Size bytes)
{
	char	   *next = into;
	TimestampTz waiting_since = 0;

	while (bytes > 0)
	{
		Size		buffered = Min(bytes, wire->input_end - wire->input_start);
		bool		is_direct;
		char	   *place;
		Size		room;
		ssize_t		received;

		if (buffered > 0)
		{
			memcpy(next, wire->input + wire->input_start, buffered);
			wire->input_start += buffered;
			next += buffered;
			bytes -= buffered;
			continue;
		}

		/* A large read goes straight to the caller's memory. */
		is_direct = bytes > sizeof(wire->input);
		room = is_direct ? bytes : sizeof(wire->input);
		place = is_direct ? next : wire->input;
		received = wire->tls ? tls_receive(wire->tls, place, room) : recv(wire->socket, place, room, 0);
		if (received > 0)
		{
			wire->input_start = 0;
			wire->input_end = is_direct ? 0 : received;
			next += received - wire->input_end;
			bytes -= received - wire->input_end;
			waiting_since = 0;
		}
		else if (received == 0)
			return wire_fail(wire, "the server closed the connection");
		else if (!should_repeat(wire, &waiting_since, wire->timeout_ms))
			return false;
	}
	return true;
}

bool
wire_receive_header(Wire *wire, char *tag, uint32 *body_bytes)
{
	FrameHeader header;

	if (!wire_receive(wire, &header, sizeof(header)))
		return false;
	if (header.length == 0)
		return wire_fail(wire, "the server sent an empty frame");
	*tag = header.tag;
	*body_bytes = header.length - 1;
	return true;
}

/*
 * Reads the body of an error message into wire->error.  Does not return if
 * the message says that this primary is fenced.
 */
WireErrorCode
wire_receive_error(Wire *wire, uint32 body_bytes)
{
	uint8		code;

	if (body_bytes < 1 || body_bytes > sizeof(wire->error))
	{
		wire_fail(wire, "the server sent an error message of %u bytes", body_bytes);
		return WIRE_RETRY;
	}
	if (!wire_receive(wire, &code, 1) || !wire_receive(wire, wire->error, body_bytes - 1))
		return WIRE_RETRY;
	wire->error[body_bytes - 1] = '\0';

	if (code == WIRE_FENCED)
		epoch_stop_fenced(wire->error);
	return code == WIRE_RETRY || code == WIRE_REFUSED ? code : WIRE_FAILED;
}
