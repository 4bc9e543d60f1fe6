# To build in another folder, run "make -f PATH/Makefile" there.
MODULE_big = flint_redo
OBJS = apply.o buffers.o main.o sandbox.o
PGFILEDESC = "flint_redo - applies WAL records to single pages"

PG_CFLAGS = -Werror
SHLIB_LINK = -lseccomp

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): redo.h
