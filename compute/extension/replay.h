/*
 * replay.h
 *	  A replica replays only into the pages that it has.
 */
#ifndef FLINT_REPLAY_H
#define FLINT_REPLAY_H

extern void replay_install(void);

#endif
