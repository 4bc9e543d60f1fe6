/*
 * node_map.c
 *	  The addresses of the services that store the branch.
 *
 * The map is one page of a file that the agent rewrites in place, and that the
 * postmaster maps into memory for all processes.  So every process has a new
 * map as soon as the agent's write has returned.  No process has to pass it on,
 * which matters because any of them can be waiting for a server that is gone.
 * In a sandbox the file is on a read-only mount.
 *
 * The file has a CRC in hexadecimal, then a line for each kind of port with
 * servers that commas separate, and then zeros.  A server is its host:port and
 * then its IP addresses, each after a space.  The agent looks those up, because
 * a lookup that hangs would keep a process from trying the other servers.
 * A process works from a copy of the map, which it keeps if it finds the file
 * half written.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "access/xlogrecovery.h"
#include "fmgr.h"
#include "lib/stringinfo.h"
#include "miscadmin.h"
#include "port/pg_crc32c.h"
#include "replication/walreceiver.h"
#include "storage/fd.h"
#include "utils/guc.h"

#include "node_map.h"
#include "shared.h"

#define NODE_MAP_FILE NODE_MAP_DIR "/storage"
#define MAP_BYTES 4096
#define CRC_DIGITS 8

static const char *mapped;
static uint32 changes;

/* Our copy, and the same text cut into addresses */
static char copy[MAP_BYTES];
static char words[MAP_BYTES];
static const char *addresses[NODE_PORTS][NODES_MAX];
static const char *ips[NODE_PORTS][NODES_MAX];
static int	counts[NODE_PORTS];

static WalReceiverFunctionsType receiver_functions;
static walrcv_connect_fn next_connect;

static bool
is_whole(const char *draft)
{
	Size		length = strnlen(draft, MAP_BYTES);
	pg_crc32c	crc;

	if (length <= CRC_DIGITS || length == MAP_BYTES)
		return false;
	INIT_CRC32C(crc);
	COMP_CRC32C(crc, draft + CRC_DIGITS, length - CRC_DIGITS);
	FIN_CRC32C(crc);
	return crc == strtoul(draft, NULL, 16);
}

static void
refresh(void)
{
	char		draft[MAP_BYTES];
	char	   *rest = words + CRC_DIGITS + 1;

	if (likely(strncmp(mapped, copy, MAP_BYTES) == 0))
		return;
	memcpy(draft, mapped, MAP_BYTES);
	if (!is_whole(draft))
		return;

	strcpy(copy, draft);
	strcpy(words, draft);
	changes++;
	for (NodePort port = 0; port < NODE_PORTS; port++)
	{
		char	   *line = strsep(&rest, "\n");

		for (counts[port] = 0; line != NULL && counts[port] < NODES_MAX; counts[port]++)
		{
			char	   *server = strsep(&line, ",");

			addresses[port][counts[port]] = strsep(&server, " ");
			ips[port][counts[port]] = server ? server : "";
		}
	}
}

/* Returns a number that rises with each map that this process sees. */
uint32
node_map_changes(void)
{
	refresh();
	return changes;
}

int
node_map_count(NodePort port)
{
	refresh();
	return counts[port];
}

/* The choice wraps around.  The result is valid until the next call of any function here. */
const char *
node_map_address(NodePort port, unsigned choice)
{
	return addresses[port][choice % node_map_count(port)];
}

/* Returns the address's position in the map, or -1. */
int
node_map_find(NodePort port, const char *address)
{
	int			position = node_map_count(port) - 1;

	while (position >= 0 && strcmp(addresses[port][position], address) != 0)
		position--;
	return position;
}

/* Returns a server's IP addresses, which spaces separate.  It is valid until the next call here. */
const char *
node_map_ips(NodePort port, const char *address)
{
	int			position = node_map_find(port, address);

	return position < 0 ? "" : ips[port][position];
}

/* "host" needs room for NODE_ADDRESS_BYTES.  It gets an IPv6 address without its brackets. */
static bool
split(const char *address, char *host, const char **port)
{
	const char *colon = strrchr(address, ':');
	int			brackets = address[0] == '[';

	if (colon == NULL || colon - address <= 2 * brackets)
		return false;
	strlcpy(host, address + brackets, Min(colon - address - 2 * brackets + 1, NODE_ADDRESS_BYTES));
	*port = colon + 1;
	return true;
}

/* Returns primary_conninfo with the safekeepers' present addresses. */
char *
node_map_conninfo(void)
{
	StringInfoData hosts;
	StringInfoData numbers;
	StringInfoData ports;
	char		own_ips[NODE_ADDRESS_BYTES];
	char		host[NODE_ADDRESS_BYTES];
	const char *port;
	char	   *conninfo;

	initStringInfo(&hosts);
	initStringInfo(&numbers);
	initStringInfo(&ports);
	refresh();
	for (int i = 0; i < counts[PORT_REPLICATION]; i++)
	{
		char	   *rest = own_ips;

		strlcpy(own_ips, ips[PORT_REPLICATION][i], sizeof(own_ips));
		while (rest != NULL && split(addresses[PORT_REPLICATION][i], host, &port))
		{
			const char *comma = hosts.len ? "," : "";

			appendStringInfo(&hosts, "%s%s", comma, host);
			appendStringInfo(&numbers, "%s%s", comma, strsep(&rest, " "));
			appendStringInfo(&ports, "%s%s", comma, port);
		}
	}
	conninfo = psprintf("%s host=%s hostaddr=%s port=%s", PrimaryConnInfo, hosts.data, numbers.data, ports.data);
	pfree(hosts.data);
	pfree(numbers.data);
	pfree(ports.data);
	return conninfo;
}

/* Takes a safekeeper's host and port as libpq gives them. */
bool
node_map_has_replication(const char *host, int port)
{
	char		address[NODE_ADDRESS_BYTES];

	snprintf(address, sizeof(address), strchr(host, ':') ? "[%s]:%d" : "%s:%d", host, port);
	return node_map_find(PORT_REPLICATION, address) >= 0;
}

/*
 * The addresses are not in primary_conninfo, because any change of that setting
 * would end a replica's stream, also from a safekeeper that stays.
 */
static WalReceiverConn *
connect_receiver(const char *conninfo, bool replication, bool logical, bool must_use_password,
				 const char *name, char **error)
{
	return next_connect(AmWalReceiverProcess() ? node_map_conninfo() : conninfo,
						replication, logical, must_use_password, name, error);
}

static const char *
show(NodePort port)
{
	static char list[MAP_BYTES];

	list[0] = '\0';
	if (mapped != NULL)
		refresh();
	for (int i = 0; i < counts[port]; i++)
		sprintf(list + strlen(list), "%s%s", i > 0 ? "," : "", addresses[port][i]);
	return list;
}

static const char *
show_pageservers(void)
{
	return show(PORT_PAGES);
}

static const char *
show_safekeepers(void)
{
	return show(PORT_PUSH);
}

void
node_map_install(void)
{
	static char *unused[2];

	DefineCustomStringVariable("flint.pageservers", "Shows the page servers, as a list of host:port.",
							   NULL, &unused[0], "", PGC_INTERNAL, 0, NULL, NULL, show_pageservers);
	DefineCustomStringVariable("flint.safekeepers", "Shows the safekeepers, as a list of host:port.",
							   NULL, &unused[1], "", PGC_INTERNAL, 0, NULL, NULL, show_safekeepers);
}

void
node_map_start(void)
{
	int			fd = BasicOpenFile(NODE_MAP_FILE, O_RDONLY);

	if (fd < 0 || (mapped = mmap(NULL, MAP_BYTES, PROT_READ, MAP_SHARED, fd, 0)) == MAP_FAILED)
		shared_fail_on_file(FATAL, "map", NODE_MAP_FILE);
	close(fd);

	/* If the page stays in memory, a disk that fails cannot take the map away. */
	(void) mlock(mapped, MAP_BYTES);
	if (node_map_changes() == 0)
		ereport(FATAL, errcode(ERRCODE_CONFIG_FILE_ERROR), errmsg("file \"%s\" is damaged", NODE_MAP_FILE));

	load_file("libpqwalreceiver", false);
	receiver_functions = *WalReceiverFunctions;
	next_connect = receiver_functions.walrcv_connect;
	receiver_functions.walrcv_connect = connect_receiver;
	WalReceiverFunctions = &receiver_functions;
}
