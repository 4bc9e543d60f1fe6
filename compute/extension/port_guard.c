/*
 * port_guard.c
 *	  Refusing logins that were meant for another branch.
 *
 * Branches share roles and passwords, so an old URL would work on whichever
 * endpoint has its port now.  The controller gives out a port again only when
 * it has no other, and that endpoint's URL then names the branch.
 */
#include "postgres.h"

#include "libpq/auth.h"
#include "utils/guc.h"

#include "flint.h"

#define OPTION "flint.expected_branch"

static bool port_is_reused;
static char *expected_branch;
static ClientAuthentication_hook_type next_authentication_hook;

/* Postgres has not applied the client's options yet. */
static void
check_login(Port *port, int status)
{
	const char *branch = GetConfigOption("flint.branch", false, false);
	const char *named = port->cmdline_options ? strstr(port->cmdline_options, OPTION "=") : NULL;

	if (next_authentication_hook)
		next_authentication_hook(port, status);
	if (status != STATUS_OK || port->raddr.addr.ss_family == AF_UNIX)
		return;

	/* With this SQLSTATE, libpq goes on to the URL's next host. */
	if (named ? strncmp(named + strlen(OPTION "="), branch, strlen(branch)) != 0 : port_is_reused)
		ereport(FATAL,
				errcode(ERRCODE_CANNOT_CONNECT_NOW),
				errmsg("this URL may be that of a deleted endpoint, which had the same port"),
				errhint("Use the whole URL that \"flint endpoint url\" prints, with its options."));
}

void
port_guard_install(void)
{
	DefineCustomBoolVariable("flint.port_is_reused", "Whether a login must name the branch.",
							 NULL, &port_is_reused, false, PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomStringVariable(OPTION, "The id of the branch that this session was meant for.",
							   NULL, &expected_branch, "", PGC_BACKEND, 0, NULL, NULL, NULL);
	next_authentication_hook = ClientAuthentication_hook;
	ClientAuthentication_hook = check_login;
}
