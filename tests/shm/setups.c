/* The host paths in the conformance suite. */
#include "conformance/conformance.h"

#include <errno.h>
#include <string.h>
#include <sys/syscall.h>

static const char *without_cma(void)
{
    static far_path_info info = FAR_INIT(info);
    if (!info.name) {
        far_agent *agent;
        check_ok(far_agent_create(NULL, NULL, &agent));
        for (size_t i = 0; !info.name || strcmp(info.name, "cma") != 0; i++)
            check_ok(far_agent_path(agent, i, &info));
        check_ok(far_agent_destroy(agent));
    }
    return info.available ? NULL : info.detail;
}

static void deny_cma(void)
{
    static bool denied;
    if (!denied)
        process_deny(NULL, SYS_process_vm_readv, EPERM);
    denied = true;
}

static const setup setups[] = {
    {.name = "mapped", .path = "mapped", .local = &mapped_medium, .remote = &mapped_medium},
    {.name = "cma",
     .path = "cma",
     .options = "paths=cma allow_ptrace=on",
     .local = &host_medium,
     .remote = &host_medium,
     .unavailable = without_cma},
    {.name = "ring",
     .path = "ring",
     .options = "paths=ring",
     .local = &host_medium,
     .remote = &host_medium},
    {.name = "agents",
     .path = "mapped,cma,ring",
     .placement = OTHER_AGENT,
     .local = &host_medium,
     .remote = &mapped_medium},
    {.name = "self",
     .path = "mapped",
     .placement = SAME_AGENT,
     .local = &host_medium,
     .remote = &host_medium},
    {.name = "containers",
     .path = "mapped",
     .local = &mapped_medium,
     .remote = &mapped_medium,
     .start = process_start_contained},
    /* This setup comes last, since its seccomp filter cannot be removed. */
    {.name = "seccomp",
     .path = "ring",
     .fallback = true,
     .options = "cma_threshold=1 log=error",
     .local = &host_medium,
     .remote = &host_medium,
     .begin = deny_cma},
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
