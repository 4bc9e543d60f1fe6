/*
 * node_map.h
 *	  The addresses of the services that store the branch.
 *
 * Each call looks for a newer map first, so the map can change between any two.
 */
#ifndef FLINT_NODE_MAP_H
#define FLINT_NODE_MAP_H

#define NODE_MAP_DIR "flint_sandbox"

/* The agent has the same limits. */
#define NODES_MAX 32
#define NODE_ADDRESS_BYTES 300

/* In the order of the map's lines */
typedef enum NodePort
{
	PORT_PAGES,
	PORT_PUSH,
	PORT_REPLICATION,
	NODE_PORTS,
} NodePort;

extern void node_map_install(void);
extern void node_map_start(void);

/* These neither allocate nor fail. */
extern uint32 node_map_changes(void);
extern int	node_map_count(NodePort port);
extern const char *node_map_address(NodePort port, unsigned choice);
extern int	node_map_find(NodePort port, const char *address);
extern const char *node_map_ips(NodePort port, const char *address);

extern char *node_map_conninfo(void);
extern bool node_map_has_replication(const char *host, int port);

#endif
