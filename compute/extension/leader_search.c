/*
 * leader_search.c
 *	  Finding out whether a silent safekeeper has been replaced as the leader.
 *
 * A member that is frozen or cut off leaves its connections open, and looks
 * just like one that is slow.  Hanging up on a slow one would only add to its
 * load.  So the pusher keeps the connection and greets the other members on a
 * second one.  They turn it away, unless one of them leads.  During an election
 * they hold the greeting until the outcome is known.
 */
#include "postgres.h"

#include <limits.h>

#include "utils/timestamp.h"

#include "leader_search.h"

/* The first search begins when an answer is this late, and each later one at twice the last. */
#define FIRST_DELAY_MS 150

/* This outlasts the time for which a member holds a greeting. */
#define GREETING_MS_MAX 450

static void end_if_answered(void);

static Wire second = {.timeout_ms = GREETING_MS_MAX,.while_waiting = end_if_answered};

/* The connection whose answer would end the search in progress, if any */
static Wire *watched;

static TimestampTz expected_at = DT_NOEND;
static int	delay_ms = FIRST_DELAY_MS;

void
leader_search_expect_answer(int within_ms)
{
	expected_at = Min(expected_at, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), within_ms));
}

void
leader_search_note_answer(void)
{
	expected_at = DT_NOEND;
	delay_ms = FIRST_DELAY_MS;
}

long
leader_search_due_in_ms(void)
{
	if (expected_at == DT_NOEND)
		return INT_MAX;
	return TimestampDifferenceMilliseconds(GetCurrentTimestamp(),
										   TimestampTzPlusMilliseconds(expected_at, delay_ms));
}

static bool
is_answered(void)
{
	return watched && wire_has_input(watched);
}

static void
end_if_answered(void)
{
	if (is_answered())
		wire_close(&second);
}

static bool
is_leader(unsigned member)
{
	char		tag = WIRE_TAG_ERROR;
	uint32		bytes;

	if (wire_connect(&second, member))
		(void) wire_receive_header(&second, &tag, &bytes);
	wire_close(&second);
	return tag != WIRE_TAG_ERROR;
}

/* Returns true if another member leads.  It then closes the connection, and sets *leader. */
bool
leader_search_if_due(Wire *current, unsigned *leader)
{
	int			count = node_map_count(current->port);
	int			own;

	if (leader_search_due_in_ms() > 0)
		return false;
	delay_ms = Min(delay_ms, INT_MAX / 2) * 2;
	if ((own = node_map_find(current->port, current->address)) < 0)
		return false;

	second.magic = current->magic;
	second.version = current->version;
	second.port = current->port;

	/* While a send is blocked, input can be old, and says nothing about the member. */
	watched = wire_has_input(current) ? NULL : current;
	for (unsigned member = own + 1; member < own + count && !is_answered(); member++)
		if (is_leader(member))
		{
			*leader = member;
			wire_fail(current, "it is silent, and safekeeper %s leads", second.address);
			return true;
		}
	return false;
}
