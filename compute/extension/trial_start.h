/*
 * trial_start.h
 *	  Whether a primary could start with the settings that are in its files.
 */
#ifndef FLINT_TRIAL_START_H
#define FLINT_TRIAL_START_H

#include "lib/stringinfo.h"
#include "utils/guc.h"

extern char *trial_start_failure(const ConfigVariable *settings, const StringInfoData *old_file);

#endif
