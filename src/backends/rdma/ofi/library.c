#include "backends/rdma/ofi/library.h"

#include "backends/rdma/provider.h"

#include <farcopy/backend/library.h>
#include <farcopy/backend/sync.h>

#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

#define LIBRARY "libfabric.so.1"
#define OLDEST_API FI_VERSION(1, 11)
#define NEWEST_API                                                                                 \
    FI_VERSION(1, 20) /* EFA does RDMA by default from 1.18, and dma-buf needs this */

far_ofi_library far_ofi;

static char load_error[256];
static _Thread_local bool for_cards; /* the argument of `load` */

/* ---- The environment ---- */

enum { NO_HANDLERS, FORK_SAFE, NO_CACHE, NO_HOOKS, SETTINGS };

static char settings[SETTINGS][40] = {
    [NO_HANDLERS] = "IPATH_NO_BACKTRACE=1",
    [FORK_SAFE] = "FI_EFA_FORK_SAFE=1",
    [NO_CACHE] = "FI_MR_CACHE_MAX_COUNT=0",
    [NO_HOOKS] = "FI_MR_CACHE_MONITOR=disabled",
};

/* The PSM library that distributions link libfabric with would take over SIGINT, SIGTERM and
 * SIGSEGV. Before Linux 5.13, EFA would end a program that forks. The cache of registrations is one
 * for the process, and MPI needs it, so it stays on for the cards: their domains are set up not to
 * cache keys. */
static bool is_needed(size_t setting)
{
    struct utsname kernel;
    if (setting == FORK_SAFE)
        return uname(&kernel) == 0 && strverscmp(kernel.release, "5.13") < 0;
    return setting == NO_HANDLERS || !for_cards;
}

static bool is_set(char *const *variables, const char *setting)
{
    size_t length = strcspn(setting, "=") + 1;
    while (*variables && strncmp(*variables, setting, length) != 0)
        variables++;
    return *variables;
}

/* Returns the environment with the settings that it needs, or null. Unlike setenv this frees
 * nothing that another thread may be reading, and for that reason the copy is never freed. */
static char **extend(char **variables)
{
    static char **copy;
    size_t used = 0;
    while (variables && variables[used])
        used++;
    if (!(copy = calloc(used + SETTINGS + 1, sizeof *copy)))
        return NULL;
    for (size_t i = 0; i < used; i++)
        copy[i] = variables[i];
    for (size_t i = 0; i < SETTINGS; i++)
        if (is_needed(i) && !is_set(copy, settings[i]))
            copy[used++] = settings[i];
    return copy;
}

/* ---- Loading ---- */

/* AWS installs its build outside the loader's usual path. */
static void *open_library(void)
{
    static const char *const names[] = {LIBRARY, "/opt/amazon/efa/lib/" LIBRARY,
                                        "/opt/amazon/efa/lib64/" LIBRARY};
    for (size_t i = 0; i < FAR_COUNT(names); i++) {
        void *library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
        if (library) {
            *load_error = '\0';
            return library;
        }
        if (i == 0) /* NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it for each thread */
            (void)snprintf(load_error, sizeof load_error, "%s", dlerror());
    }
    return NULL;
}

/* The library reads its environment in the first call that needs its providers. */
static void start_library(void)
{
    void *library = open_library();
    if (!library)
        return;
#define BIND(name)                                                                                 \
    if (!far_library_bind(library, "fi_" #name, &far_ofi.name))                                    \
        strcpy(load_error, "libfabric has no fi_" #name);
    FAR_OFI_CALLS(BIND)
#undef BIND
    if (*load_error)
        return;
    far_ofi.api = (uint32_t)far_min(far_ofi.version(), NEWEST_API);
    struct fi_info *providers = NULL;
    if (far_ofi.api < OLDEST_API)
        strcpy(load_error, "libfabric is older than release 1.11");
    else if (far_ofi.getinfo(far_ofi.api, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers) == 0)
        far_ofi.freeinfo(providers);
}

/* A program that has loaded libfabric itself keeps its settings. The library is never closed. */
static void load(void)
{
    char **extended = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD) ? NULL : extend(environ);
    if (extended)
        environ = extended;
    start_library();
    if (!extended || !environ)
        return;
    /* Only the settings are taken out again. A provider or another thread may have called setenv
     * meanwhile, which changes the copy in place or replaces it. */
    char **kept = environ;
    for (char **each = environ; *each; each++)
        if ((uintptr_t)*each - (uintptr_t)settings >= sizeof settings)
            *kept++ = *each;
    *kept = NULL;
}

far_status far_ofi_load(bool cards)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    for_cards = cards;
    (void)pthread_once(&once, load);
    return *load_error ? FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s", load_error) : FAR_OK;
}

far_status far_ofi_check(ssize_t result, const char *call, const char *port)
{
    if (result == 0)
        return FAR_OK;
    far_status status = result == -FI_ENOMEM ? far_rdma_status_of_enomem() : FAR_ERR_DEVICE;
    return FAR_FAIL(status, "%s on %s: %s", call, port, far_ofi.strerror((int)-result));
}

bool far_ofi_close_handle(struct fid *handle, const char *port)
{
    int result = fi_close(handle);
    if (result != 0)
        far_log(FAR_LOG_ERROR, "ofi: fi_close on %s: %s", port, far_ofi.strerror(-result));
    return result == 0;
}
