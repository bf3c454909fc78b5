/* The process's log. The calls that write lines are in the backend kit. */
#ifndef FAR_UTIL_LOG_H
#define FAR_UTIL_LOG_H

#include <farcopy/backend/common.h>

/* Takes a level's name, such as "debug". */
far_status far_log_configure(const char *name);

/* How many lines were dropped, because stderr or the handler fell too far behind. */
uint64_t far_log_dropped(void);

#endif
