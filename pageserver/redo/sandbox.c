/*
 * sandbox.c
 *	  Confines the process.  Redo routines trust their input, so a tenant's
 *	  WAL has to be treated as able to run code here.
 */
#include "postgres.h"

#include <seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include "redo.h"

/* This covers the largest request and its largest record decoded, with room to spare. */
#define MEMORY_BYTES_MAX	((rlim_t) 512 << 20)
/* A record may use between one and two times this much processor time. */
#define WATCHDOG_SECONDS	30

static volatile sig_atomic_t progressed;

void
SandboxNoteProgress(void)
{
	progressed = true;
}

/*
 * The page server kills a process that takes too long.  This is for one that
 * is in a loop when the page server dies, and so never sees stdin close.
 */
static void
watchdog(int signal_number)
{
	if (!progressed)
		_exit(1);
	progressed = false;
}

static void
start_watchdog(void)
{
	struct sigaction action = {.sa_handler = watchdog};
	struct itimerval timer = {{WATCHDOG_SECONDS, 0}, {WATCHDOG_SECONDS, 0}};
	sigset_t	signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGVTALRM);
	if (sigaction(SIGVTALRM, &action, NULL) != 0 ||
		sigprocmask(SIG_UNBLOCK, &signals, NULL) != 0 ||
		setitimer(ITIMER_VIRTUAL, &timer, NULL) != 0)
		elog(ERROR, "could not start the watchdog: %m");
}

static void
lower_limit(int resource, rlim_t value)
{
	struct rlimit limit;

	if (getrlimit(resource, &limit) != 0)
		elog(ERROR, "could not get a resource limit: %m");
	limit.rlim_cur = limit.rlim_max = Min(limit.rlim_cur, value);
	if (setrlimit(resource, &limit) != 0)
		elog(ERROR, "could not set a resource limit: %m");
}

static void
check_seccomp(int result)
{
	if (result < 0)
		elog(ERROR, "could not enter the seccomp sandbox: %s", strerror(-result));
}

#define ALLOW(call) \
	check_seccomp(seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(call), 0))
#define ALLOW_IF(call, test) \
	check_seccomp(seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(call), 1, test))

/* From here on, any call but those listed kills the process. */
void
SandboxEnter(void)
{
	scmp_filter_ctx filter = seccomp_init(SCMP_ACT_KILL_PROCESS);

	if (filter == NULL)
		check_seccomp(-ENOSYS);
	lower_limit(RLIMIT_CORE, 0);
	lower_limit(RLIMIT_AS, MEMORY_BYTES_MAX);
	start_watchdog();

	ALLOW_IF(read, SCMP_A0(SCMP_CMP_EQ, STDIN_FILENO));
	ALLOW_IF(write, SCMP_A0(SCMP_CMP_EQ, STDOUT_FILENO));
	ALLOW_IF(write, SCMP_A0(SCMP_CMP_EQ, STDERR_FILENO));
	ALLOW(exit_group);
	ALLOW(rt_sigreturn);

	/* malloc() needs these. */
	ALLOW(brk);
	ALLOW_IF(mmap, SCMP_A3(SCMP_CMP_MASKED_EQ, MAP_ANONYMOUS, MAP_ANONYMOUS));
	ALLOW(mremap);
	ALLOW(munmap);
	check_seccomp(seccomp_rule_add(filter, SCMP_ACT_ERRNO(EINVAL),
								   SCMP_SYS(madvise), 0));

	check_seccomp(seccomp_load(filter));
	seccomp_release(filter);
}
