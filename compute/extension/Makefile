# Builds the flint extension with PGXS: make PG_CONFIG=.../pg_config install
MODULE_big = flint
OBJS = activity.o admission.o alter_system.o branch_end.o commit_order.o counters.o creation.o disk_share.o \
	epoch.o feedback.o flint.o fresh_reads.o full_disk.o functions.o handover.o held.o hold_rules.o index_hints.o \
	janitor.o kept.o leader_search.o leftovers.o local_cache.o login_check.o lsn_wait.o node_map.o old_wal.o \
	oldest_snapshot.o orders.o orphans.o page_client.o page_servers.o password.o pooled.o port_guard.o pusher.o quorum.o \
	read_ahead.o relations.o replay.o report.o routed.o shared.o signer.o slots.o slru.o standbys.o \
	statistics.o storage.o subscriptions.o tenant_limits.o throttle.o tls.o trial_start.o unlogged.o versions.o \
	warm.o wire.o
# flint is always the first library that a compute loads, and a process has only one libpq.so.5. So
# every later library gets ours, wherever it was built and whatever its own search path says.
# Replicas cannot stream with an older one.
SHLIB_LINK = -lssl -lcrypto -lzstd -Wl,-rpath,'$$ORIGIN' $(libpq)
PG_CPPFLAGS = -I$(libpq_srcdir)
EXTENSION = flint
DATA = flint--1.0.sql
PG_CFLAGS = -Werror

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
