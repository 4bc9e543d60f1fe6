# Builds the flint extension with PGXS: make PG_CONFIG=.../pg_config install
MODULE_big = flint
OBJS = admission.o counters.o epoch.o feedback.o flint.o full_disk.o functions.o held.o \
	hold_rules.o janitor.o local_cache.o login_check.o orders.o page_client.o password.o \
	port_guard.o pusher.o quorum.o read_ahead.o relations.o replay.o report.o shared.o slru.o \
	storage.o subscriptions.o throttle.o tls.o versions.o warm.o wire.o
# The extension calls nothing in libpq. It is linked because flint is always the first library that
# a compute loads, and a process has only one libpq.so.5: every later library then gets ours,
# wherever it was built and whatever its own search path says. Replicas cannot stream with an older one.
SHLIB_LINK = -lssl -lcrypto -Wl,-rpath,'$$ORIGIN' -Wl,--push-state,--no-as-needed $(libpq) -Wl,--pop-state
EXTENSION = flint
DATA = flint--1.0.sql
PG_CFLAGS = -Werror

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
