/* Structs that begin with their size are in the backend kit. */
#ifndef FAR_UTIL_SIZED_H
#define FAR_UTIL_SIZED_H

#include <farcopy/backend/sized.h>

#endif
