#include "fuzz/fuzz.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerInitialize(const int *argc, char **const *argv);

int LLVMFuzzerInitialize(const int *argc, char **const *argv)
{
    (void)argc;
    (void)argv;
    fuzz_prepare();
    return 0;
}

void fuzz_seed(const void *bytes, size_t length)
{
    static unsigned count;
    const char *folder = getenv("FARCOPY_FUZZ_SEEDS");
    if (!folder)
        return;
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/seed-%u", folder, count++);
    FILE *file = fopen(path, "wb");
    require(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
}

far_agent *fuzz_agent(const char *name)
{
    far_agent_options options = {.size = sizeof options,
                                 .paths = "tcp",
                                 .interfaces = "lo",
                                 .log = "off",
                                 .spin = FAR_OFF,
                                 .notification_memory = FAR_MIB};
    far_agent *agent;
    require(far_agent_create(name, &options, &agent) == FAR_OK);
    return agent;
}

void fuzz_fail(const char *condition, int line)
{
    (void)fprintf(stderr, "line %d: %s is false; the last error is: %s\n", line, condition,
                  far_last_error());
    abort();
}
