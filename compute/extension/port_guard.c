/*
 * port_guard.c
 *	  Refusing logins that were meant for another branch.
 *
 * A branch begins with its parent's roles and passwords, so an old URL could
 * work on whichever endpoint has its port now.  The controller gives out a port
 * again only when it has no other, and that endpoint's URL then names the
 * branch.
 *
 * The superuser has a password of its own on each branch.  A replica or a
 * reader cannot write that to the catalog, so the agent leaves the verifier in
 * a file for as long as the catalog may have the parent's.
 */
#include "postgres.h"

#include "common/string.h"
#include "libpq/auth.h"
#include "libpq/crypt.h"
#include "storage/fd.h"
#include "utils/guc.h"

#include "flint.h"
#include "orders.h"
#include "routed.h"
#include "shared.h"

#define OPTION "flint.expected_branch"
#define OWN_PASSWORD_FILE "flint_own_password"

static bool port_is_reused;
static char *url_branch;
static char *expected_branch;
static ClientAuthentication_hook_type next_authentication_hook;
static role_password_hook_type next_password_hook;

/* Returns NULL if the file is empty.  Any failure ends the login, or the parent's password would work. */
static char *
read_own_password(void)
{
	FILE	   *file = AllocateFile(OWN_PASSWORD_FILE, "r");
	char	   *verifier;

	if (file == NULL)
		shared_fail_on_file(FATAL, "open", OWN_PASSWORD_FILE);
	verifier = pg_get_line(file, NULL);
	if (ferror(file))
		shared_fail_on_file(FATAL, "read", OWN_PASSWORD_FILE);
	FreeFile(file);
	return verifier;
}

static char *
choose_password(const char *role)
{
	char	   *verifier = strcmp(role, URL_ROLE) == 0 ? read_own_password() : NULL;

	return verifier == NULL && next_password_hook ? next_password_hook(role) : verifier;
}

/* Postgres has not applied the client's options yet. */
static void
check_login(Port *port, int status)
{
	const char *named = port->cmdline_options ? strstr(port->cmdline_options, OPTION "=") : NULL;

	if (next_authentication_hook)
		next_authentication_hook(port, status);
	if (status != STATUS_OK || port->raddr.addr.ss_family == AF_UNIX || routed_is_verified)
		return;

	/* With this SQLSTATE, libpq goes on to the URL's next host. */
	if (named ? strncmp(named + strlen(OPTION "="), url_branch, strlen(url_branch)) != 0 : port_is_reused)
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
	DefineCustomStringVariable("flint.url_branch", "The id by which a login names the branch.",
							   NULL, &url_branch, "", PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomStringVariable(OPTION, "The id of the branch that this session was meant for.",
							   NULL, &expected_branch, "", PGC_BACKEND, 0, NULL, NULL, NULL);
	next_authentication_hook = ClientAuthentication_hook;
	ClientAuthentication_hook = check_login;
	next_password_hook = role_password_hook;
	role_password_hook = choose_password;
}
