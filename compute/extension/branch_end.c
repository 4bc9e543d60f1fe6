/*
 * branch_end.c
 *	  Asking the safekeepers' leader where the branch ends.
 *
 * A compute has one question out at a time.  A session that finds none asks on
 * a connection of its own, for itself and for all who are waiting.  That takes
 * two wake-ups fewer than asking through a worker, and no worker slot.
 *
 * An answer to a question that was already out may be older than a commit
 * that the session's client has heard of.  So questions are numbered as they
 * are sent, and a session takes only the answer to one that is sent after it
 * has arrived.
 *
 * The exception is an idle branch, whose leader can promise to append nothing
 * for a moment.  We count that moment from before the question was sent, so it
 * ends here before it ends there.  A promise can delay a commit, so we ask for
 * one only while sessions queue for answers.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "portability/instr_time.h"
#include "storage/condition_variable.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/wait_event.h"

#include "branch_end.h"
#include "counters.h"
#include "shared.h"
#include "wire.h"

#define TAG_QUESTION 'Q'
#define TAG_ANSWER 'q'

/* A leader without a quorum says so after 650 ms. */
#define SILENCE_MS_MAX 1000
#define RETRY_PAUSE_MS_MAX 50

/* A session that is woken to ask may be cancelled instead, so the others look again after this. */
#define RECHECK_MS 100

typedef struct Answer
{
	BranchEnd	end;
	uint64		promise_us;
} Answer;

typedef struct Questions
{
	slock_t		lock;
	bool		has_asker;
	bool		is_crowded;		/* a session has had to wait for an asker */
	uint64		sent;			/* the number of the last question */
	uint64		answered;		/* the question that "end" answers */
	BranchEnd	end;
	uint64		promised_until_us;

	/* Sessions wait for the question that is out or for the next, by its number's parity. */
	ConditionVariable answers[2];

	/* The safekeeper to ask.  This rises whenever one fails us. */
	pg_atomic_uint32 member;
} Questions;

static void check_for_interrupts(void);

static Questions *questions;
static uint32 wait_event;
static Wire wire = {"FLFR", 1, PORT_PUSH, SILENCE_MS_MAX, check_for_interrupts};
static uint32 connected_member;

static void
check_for_interrupts(void)
{
	CHECK_FOR_INTERRUPTS();
}

static uint64
monotonic_us(void)
{
	instr_time	now;

	INSTR_TIME_SET_CURRENT(now);
	return INSTR_TIME_GET_MICROSEC(now);
}

static bool
is_connected(void)
{
	return wire_is_usable(&wire) && connected_member == pg_atomic_read_u32(&questions->member);
}

/*
 * This also follows an interrupt, or else statements that time out before we
 * do would never get past a frozen member.
 */
static void
leave_member(int code, Datum argument)
{
	uint32		failed = connected_member;

	wire_close(&wire);
	(void) pg_atomic_compare_exchange_u32(&questions->member, &failed, connected_member + 1);
}

static bool
connect_to_member(void)
{
	connected_member = pg_atomic_read_u32(&questions->member);
	return wire_connect(&wire, connected_member);
}

/* A TLS handshake takes milliseconds, so a session makes it before others depend on it. */
static void
prepare_to_ask(void)
{
	pgstat_report_wait_start(wait_event);
	PG_ENSURE_ERROR_CLEANUP(leave_member, 0);
	if (!connect_to_member())
		leave_member(0, 0);
	PG_END_ENSURE_ERROR_CLEANUP(leave_member, 0);
	pgstat_report_wait_end();
}

static bool
ask_member(bool wants_promise, Answer *answer)
{
	char		tag;
	uint32		bytes;

	if (!wire_send(&wire, TAG_QUESTION, &wants_promise, 1, NULL, 0) ||
		!wire_receive_header(&wire, &tag, &bytes))
		return false;
	if (tag == TAG_ANSWER && bytes == sizeof(*answer))
		return wire_receive(&wire, answer, sizeof(*answer));
	if (tag != WIRE_TAG_ERROR)
		return wire_fail(&wire, "unexpected message with tag %d and %u bytes", tag, bytes);
	if (wire_receive_error(&wire, bytes) != WIRE_RETRY)
		ereport(ERROR,
				errcode(ERRCODE_CONNECTION_FAILURE),
				errmsg("safekeeper %s refuses to say where the branch ends: %s", wire.address, wire.error));
	return false;
}

static Answer
ask_leader(bool wants_promise)
{
	Answer		answer;

	/* The failure of an old connection says little, because the leader closes idle ones. */
	if (is_connected() && ask_member(wants_promise, &answer))
		return answer;
	for (int failures = 1; !connect_to_member() || !ask_member(wants_promise, &answer); failures++)
	{
		leave_member(0, 0);
		if (failures % node_map_count(PORT_PUSH) == 0)
		{
			(void) WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, Min(failures, RETRY_PAUSE_MS_MAX), wait_event);
			pgstat_report_wait_start(wait_event);
		}
		CHECK_FOR_INTERRUPTS();
	}
	return answer;
}

/* The answer may still come, so the connection is of no more use. */
static void
give_up(int code, Datum argument)
{
	leave_member(code, argument);
	SpinLockAcquire(&questions->lock);
	questions->has_asker = false;
	SpinLockRelease(&questions->lock);
	ConditionVariableSignal(&questions->answers[0]);
	ConditionVariableSignal(&questions->answers[1]);
}

static void
ask_for_all(void)
{
	uint64		asked_at_us = monotonic_us();
	Answer		answer;
	uint64		number;
	bool		wants_promise;

	SpinLockAcquire(&questions->lock);
	number = ++questions->sent;
	wants_promise = questions->is_crowded;
	questions->is_crowded = false;
	SpinLockRelease(&questions->lock);

	counter_add(COUNTER_FRESH_READ_REQUESTS, 1);
	pgstat_report_wait_start(wait_event);
	PG_ENSURE_ERROR_CLEANUP(give_up, 0);
	answer = ask_leader(wants_promise);
	PG_END_ENSURE_ERROR_CLEANUP(give_up, 0);
	pgstat_report_wait_end();

	SpinLockAcquire(&questions->lock);
	questions->end = answer.end;

	/* An eighth is left unused, in case the leader's clock is faster than ours. */
	questions->promised_until_us = asked_at_us + answer.promise_us * 7 / 8;
	questions->answered = number;
	questions->has_asker = false;
	SpinLockRelease(&questions->lock);
	ConditionVariableBroadcast(&questions->answers[number % 2]);

	/* One of those who came later asks next, unless the promise may serve them all. */
	if (answer.promise_us > 0)
		ConditionVariableBroadcast(&questions->answers[(number + 1) % 2]);
	else
		ConditionVariableSignal(&questions->answers[(number + 1) % 2]);
}

BranchEnd
branch_end(void)
{
	uint64		arrived_at_us = monotonic_us();
	uint64		needed = 0;
	bool		is_prepared = is_connected();

	for (;;)
	{
		BranchEnd	end;
		bool		is_answered;
		bool		must_ask;

		SpinLockAcquire(&questions->lock);
		if (needed == 0)
			needed = questions->sent + 1;
		end = questions->end;
		is_answered = questions->answered >= needed || arrived_at_us < questions->promised_until_us;
		must_ask = !is_answered && !questions->has_asker;
		questions->has_asker |= must_ask && is_prepared;
		questions->is_crowded |= !is_answered && !must_ask;
		SpinLockRelease(&questions->lock);

		if (is_answered || must_ask)
			ConditionVariableCancelSleep();
		if (is_answered)
			return end;
		if (!must_ask)
			(void) ConditionVariableTimedSleep(&questions->answers[needed % 2], RECHECK_MS, wait_event);
		else if (is_prepared)
			ask_for_all();
		else
			prepare_to_ask();
		is_prepared |= must_ask;
	}
}

void
branch_end_install(void)
{
	shared_request("flint questions", sizeof(Questions), &questions);
}

void
branch_end_start(void)
{
	ConditionVariableInit(&questions->answers[0]);
	ConditionVariableInit(&questions->answers[1]);
	wait_event = WaitEventExtensionNew("FlintBranchEnd");
}
