/* The ways in which the `file` path is tested. */
#ifndef TESTS_FILE_SETUPS_H
#define TESTS_FILE_SETUPS_H

#include "file/cases.h"
#include "gpu/media.h"

static const char *staging_lacking(void)
{
    return gpu_lacking() ? gpu_lacking() : direct_lacking();
}

#define SETUP(title, settings, memory, file, lacking)                                              \
    {                                                                                              \
        .name = (title), .path = "file", .options = "paths=file " settings,                        \
        .placement = SAME_AGENT, .local = &memory##_medium, .remote = &file##_medium,              \
        .unavailable = (lacking)                                                                   \
    }

static const setup setups[] = {
    SETUP("uring", "file_engine=uring", host, direct, uring_lacking),
    SETUP("uring_cached", "file_engine=uring", host, cached, uring_lacking),
    SETUP("threads", "file_engine=threads", host, direct, direct_lacking),
    SETUP("threads_cached", "file_engine=threads", host, cached, NULL),
    SETUP("narrow", "file_depth=1 spin=off", host, direct, direct_lacking),
    SETUP("staged", "", gpu, direct, staging_lacking),
    SETUP("staged_narrow", "staging_memory=2MiB", chain, cached, gpu_lacking),
};

#endif
