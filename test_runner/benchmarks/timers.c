/*
 * timers.c
 *	  Times single page reads, and bare round trips, from inside a backend.
 */
#include "postgres.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "access/relation.h"
#include "catalog/pg_type.h"
#include "fmgr.h"
#include "portability/instr_time.h"
#include "storage/bufmgr.h"
#include "utils/array.h"

PG_MODULE_MAGIC;

#define REQUEST_BYTES 48

static Datum
microseconds_since(instr_time began)
{
	instr_time	now;

	INSTR_TIME_SET_CURRENT(now);
	INSTR_TIME_SUBTRACT(now, began);
	return Float8GetDatum(INSTR_TIME_GET_NANOSEC(now) / 1000.0);
}

/* time_reads(regclass, int[]): each block into shared buffers, in microseconds */
PG_FUNCTION_INFO_V1(time_reads);
Datum
time_reads(PG_FUNCTION_ARGS)
{
	Relation	relation = relation_open(PG_GETARG_OID(0), AccessShareLock);
	Datum	   *values;
	int			count;

	deconstruct_array_builtin(PG_GETARG_ARRAYTYPE_P(1), INT4OID, &values, NULL, &count);
	for (int i = 0; i < count; i++)
	{
		instr_time	began;

		INSTR_TIME_SET_CURRENT(began);
		ReleaseBuffer(ReadBuffer(relation, DatumGetInt32(values[i])));
		values[i] = microseconds_since(began);
	}
	relation_close(relation, AccessShareLock);
	PG_RETURN_ARRAYTYPE_P(construct_array_builtin(values, count, FLOAT8OID));
}

static int
without_delay(int socket)
{
	const int	on = 1;

	if (setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0)
		elog(FATAL, "could not set up a socket: %m");
	return socket;
}

/* time_round_trips(int): a short request to another process, and 8 kB back */
PG_FUNCTION_INFO_V1(time_round_trips);
Datum
time_round_trips(PG_FUNCTION_ARGS)
{
	static char page[BLCKSZ];
	int			count = PG_GETARG_INT32(0);
	Datum	   *values = palloc_array(Datum, count);
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t	length = sizeof(address);
	int			listener = socket(AF_INET, SOCK_STREAM, 0);
	int			client = without_delay(socket(AF_INET, SOCK_STREAM, 0));
	int			server;
	pid_t		child;

	if (bind(listener, (struct sockaddr *) &address, length) != 0 || listen(listener, 1) != 0 ||
		getsockname(listener, (struct sockaddr *) &address, &length) != 0 ||
		connect(client, (struct sockaddr *) &address, length) != 0)
		elog(FATAL, "could not connect over loopback: %m");
	server = without_delay(accept(listener, NULL, NULL));

	if ((child = fork()) == 0)
	{
		close(client);
		while (recv(server, page, REQUEST_BYTES, MSG_WAITALL) == REQUEST_BYTES)
			send(server, page, BLCKSZ, 0);
		_exit(0);
	}
	close(server);
	close(listener);

	for (int i = 0; i < count; i++)
	{
		instr_time	began;

		INSTR_TIME_SET_CURRENT(began);
		if (send(client, page, REQUEST_BYTES, 0) != REQUEST_BYTES ||
			recv(client, page, BLCKSZ, MSG_WAITALL) != BLCKSZ)
			elog(FATAL, "could not make a round trip: %m");
		values[i] = microseconds_since(began);
	}
	close(client);
	waitpid(child, NULL, 0);
	PG_RETURN_ARRAYTYPE_P(construct_array_builtin(values, count, FLOAT8OID));
}
