/* The process's log level. The calls that write lines are in <farcopy/backend.h>. */
#ifndef FAR_BASE_LOG_H
#define FAR_BASE_LOG_H

#include "base/common.h"

/* Takes a level's name, such as "debug". */
far_status far_log_configure(const char *name);

#endif
