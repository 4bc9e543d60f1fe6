# Builds the flint extension with PGXS: make PG_CONFIG=.../pg_config install
MODULE_big = flint
OBJS = admission.o counters.o epoch.o flint.o functions.o held.o hold_rules.o janitor.o \
	local_cache.o page_client.o pusher.o quorum.o read_ahead.o relations.o replay.o report.o \
	shared.o slru.o storage.o throttle.o tls.o versions.o warm.o wire.o
SHLIB_LINK = -lssl -lcrypto
EXTENSION = flint
DATA = flint--1.0.sql
PG_CFLAGS = -Werror

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
