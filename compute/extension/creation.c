/*
 * creation.c
 *	  Making a role or a database for the agent.
 */
#include "postgres.h"

#include "commands/dbcommands.h"
#include "commands/user.h"
#include "nodes/makefuncs.h"
#include "utils/acl.h"

#include "orders.h"

static List *
one_option(char *name, char *value)
{
	return list_make1(makeDefElem(name, (Node *) makeString(value), -1));
}

static bool
create_role(char *name, char *verifier)
{
	CreateRoleStmt *statement = makeNode(CreateRoleStmt);

	if (OidIsValid(get_role_oid(name, true)))
		return false;
	statement->stmt_type = ROLESTMT_USER;
	statement->role = name;
	statement->options = one_option("password", verifier);
	CreateRole(make_parsestate(NULL), statement);
	return true;
}

static bool
create_database(char *name, char *owner)
{
	CreatedbStmt *statement = makeNode(CreatedbStmt);

	if (OidIsValid(get_database_oid(name, true)))
		return false;
	statement->dbname = name;
	statement->options = one_option("owner", owner);
	createdb(make_parsestate(NULL), statement);
	return true;
}

/*
 * The arguments are "role" with a name and a verifier, or "database" with a
 * name and an owner.  The result is "true", or "false" if it exists already.
 */
void
creation_run(List *arguments, StringInfo result)
{
	bool		is_new;

	if (list_length(arguments) != 3)
		elog(ERROR, "the order to create something has %d lines", list_length(arguments));
	is_new = (strcmp(linitial(arguments), "role") == 0 ? create_role : create_database)
		(lsecond(arguments), lthird(arguments));
	appendStringInfoString(result, is_new ? "true" : "false");
}
