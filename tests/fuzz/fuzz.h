/* What the libFuzzer targets share. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include <farcopy/backend/common.h>

/* Each target defines these two. The first runs once, and makes the seeds. */
void fuzz_prepare(void);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

/* Adds a sound input to the folder that FARCOPY_FUZZ_SEEDS names, if it names one. */
void fuzz_seed(const void *bytes, size_t length);

/* An agent on loopback that logs nothing. */
far_agent *fuzz_agent(const char *name);

#define require(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __LINE__))
_Noreturn void fuzz_fail(const char *condition, int line);

#endif
