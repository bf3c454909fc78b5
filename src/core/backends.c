#include "core/backends.h"

#include "core/agent.h"

#include <farcopy/backend/library.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/sized.h>

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The build writes builtin_backends.inc, so that the core names none of them. */
#define BACKEND(name) extern const far_backend far_##name##_backend;
#include "builtin_backends.inc"
#undef BACKEND

static const far_backend *const builtin[] = {
#define BACKEND(name) &far_##name##_backend,
#include "builtin_backends.inc"
#undef BACKEND
    NULL,
};

#define KNOWN_FLAGS (2U * FAR_BACKEND_WINDOW_OPS - 1)
#define MEMORY_KINDS (FAR_KIND_BIT(FAR_KIND_HOST) | FAR_KIND_BIT(FAR_KIND_GPU))

/* Every table of this version reaches to its last required entry. */
#define LEAST_TABLE_BYTES offsetof(far_backend, poll)

far_status far_backend_builtin(const char *name, far_backend *table)
{
    FAR_REQUIRE(name);
    FAR_REQUIRE(table);
    size_t size = table->size;
    if (size < LEAST_TABLE_BYTES)
        return FAR_FAIL(FAR_ERR_INVALID, "far_backend.size is %zu: set it to the struct's size",
                        size);
    for (size_t i = 0; builtin[i]; i++)
        if (strcmp(builtin[i]->name, name) == 0) {
            memcpy(memset(table, 0, size), builtin[i], far_min(size, sizeof *table));
            table->size = size;
            return FAR_OK;
        }
    return FAR_FAIL(FAR_ERR_NOT_FOUND, "no backend called '%s' is built in", name);
}

static far_status add(far_backends *backends, const far_backend *table)
{
    unsigned at = 0;
    while (at < backends->count && strcmp(backends->tables[at].name, table->name) != 0)
        at++;
    if (at == FAR_MAX_BACKENDS)
        return FAR_FAIL(FAR_ERR_LIMIT, "an agent has at most %d backends", FAR_MAX_BACKENDS);
    static const far_option no_options = {0};
    far_backend *copy = &backends->tables[at];
    *copy = *table;
    copy->size = sizeof *copy;
    copy->local_kinds = copy->local_kinds ? copy->local_kinds : MEMORY_KINDS;
    copy->remote_kinds = copy->remote_kinds ? copy->remote_kinds : MEMORY_KINDS;
    copy->options = copy->options ? copy->options : &no_options;
    backends->count += at == backends->count;
    backends->slots[at].table = copy;
    return FAR_OK;
}

/* Copies the table of a backend that may have been built with older or newer headers. */
static far_status read_table(const char *path, const far_backend *theirs, far_backend *table)
{
    if (!theirs || theirs->version != FAR_BACKEND_VERSION)
        return FAR_FAIL(
            FAR_ERR_VERSION,
            "%s has no backend table of version %d: build it with the headers of farcopy %s", path,
            FAR_BACKEND_VERSION, far_version());
    if (theirs->size < LEAST_TABLE_BYTES || theirs->size > 16 * sizeof *table)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "the backend table of %s has the size %zu: set it to sizeof(far_backend)",
                        path, theirs->size);
    bool newer = theirs->flags & ~KNOWN_FLAGS;
    for (size_t i = sizeof *table; i < theirs->size; i++)
        newer |= ((const char *)theirs)[i] != 0;
    if (newer)
        return FAR_FAIL(FAR_ERR_VERSION,
                        "the backend table of %s has a flag or an entry that farcopy %s lacks",
                        path, far_version());
    memcpy(memset(table, 0, sizeof *table), theirs, far_min(theirs->size, sizeof *table));
    if (!table->name || !*table->name || strlen(table->name) > UINT8_MAX || !table->paths ||
        !table->paths[0] || !table->open || !table->close || !table->probe || !table->link_open ||
        !table->link_close || !table->route || !table->submit || !table->cancel_pending)
        return FAR_FAIL(FAR_ERR_INVALID, "the backend table of %s lacks a required entry", path);
    return FAR_OK;
}

/* Libraries are never unloaded: transfers keep pointers to their path names. */
static far_status load(far_backends *backends, const char *folder, const char *file)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, file) >= (int)sizeof path)
        return FAR_FAIL(FAR_ERR_INVALID, "backend_dir (FARCOPY_BACKEND_DIR) is too long");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const far_backend *(*entry)(uint32_t);
    if (!library || !far_library_bind(library, "far_backend_entry", (void *)&entry))
        return FAR_FAIL(FAR_ERR_INVALID, "cannot load a backend: %s", dlerror());
    far_backend table;
    FAR_TRY(read_table(path, entry(FAR_BACKEND_VERSION), &table));
    return add(backends, &table);
}

static int is_library(const struct dirent *entry)
{
    const char *suffix = strrchr(entry->d_name, '.');
    return suffix && strcmp(suffix, ".so") == 0;
}

static far_status load_folder(far_backends *backends, const char *folder)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, is_library, alphasort);
    if (count < 0)
        return far_fail_errno(errno, "backend_dir (FARCOPY_BACKEND_DIR): cannot read '%s'", folder);
    far_status status = FAR_OK;
    for (int i = 0; i < count; i++) {
        if (status == FAR_OK)
            status = load(backends, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static int by_priority(const void *left, const void *right)
{
    const far_backend *a = ((const far_backend_slot *)left)->table;
    const far_backend *b = ((const far_backend_slot *)right)->table;
    return a->priority != b->priority ? (a->priority > b->priority) - (a->priority < b->priority)
                                      : strcmp(a->name, b->name);
}

static far_status number_paths(far_backends *backends)
{
    qsort(backends->slots, backends->count, sizeof backends->slots[0], by_priority);
    for (unsigned i = 0; i < backends->count; i++) {
        far_backend_slot *slot = &backends->slots[i];
        slot->first_path = backends->path_count;
        while (slot->table->paths[slot->path_count]) {
            if (backends->path_count == FAR_MAX_PATHS)
                return FAR_FAIL(FAR_ERR_LIMIT, "an agent has at most %d paths", FAR_MAX_PATHS);
            backends->paths[backends->path_count++] = slot->table->paths[slot->path_count++];
        }
    }
    return FAR_OK;
}

static far_status unknown_path(const far_backends *backends, const char *name, size_t length)
{
    char known[256] = "";
    for (unsigned i = 0; i < backends->path_count; i++) {
        size_t used = strlen(known);
        (void)snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "",
                       backends->paths[i]);
    }
    return FAR_FAIL(FAR_ERR_INVALID, "'%.*s' is not a path; there are %s", (int)far_min(length, 64),
                    name, known);
}

far_status far_paths_parse(const far_backends *backends, const char *text, far_paths *paths)
{
    const char *name;
    size_t length;
    *paths = 0;
    while (far_parse_item(&text, &name, &length)) {
        far_paths named = 0;
        for (unsigned i = 0; i < backends->path_count; i++)
            if (strncasecmp(backends->paths[i], name, length) == 0 && !backends->paths[i][length])
                named |= 1U << i;
        if (!named)
            return unknown_path(backends, name, length);
        *paths |= named;
    }
    return FAR_OK;
}

static far_status open_slot(far_agent *agent, unsigned index)
{
    far_backend_slot *slot = &agent->backends.slots[index];
    uint32_t allowed = far_paths_of(slot, agent->backends.allowed);
    if (slot->open || (!allowed && !slot->required && !(slot->table->flags & FAR_BACKEND_ALWAYS)))
        return FAR_OK;
    far_status status = slot->table->open(agent, index, allowed, &slot->state);
    slot->open = status == FAR_OK;
    bool hooks = slot->open && (slot->table->region_open || slot->table->region_close);
    for (unsigned kind = 0; hooks && kind < FAR_COUNT(agent->backends.region_hooks); kind++)
        if ((slot->table->local_kinds | slot->table->remote_kinds) & FAR_KIND_BIT(kind))
            agent->backends.region_hooks[kind] |= UINT32_C(1) << index;
    if (status != FAR_ERR_UNSUPPORTED)
        return status;
    (void)snprintf(slot->unavailable_reason, sizeof slot->unavailable_reason, "%s",
                   far_last_error());
    return FAR_OK;
}

far_status far_backends_open(far_agent *agent)
{
    far_backends *backends = &agent->backends;
    for (size_t i = 0; builtin[i]; i++)
        FAR_TRY(add(backends, builtin[i]));
    if (agent->options.backend_dir)
        FAR_TRY(load_folder(backends, agent->options.backend_dir));
    FAR_TRY(number_paths(backends));
    FAR_TRY(far_backend_options_resolve(backends));
    far_variables_check(agent);
    FAR_TRY(far_pool_create("far-work", 0, &agent->cpus, &backends->work_threads));

    backends->allowed = UINT32_MAX;
    if (agent->options.paths &&
        far_paths_parse(backends, agent->options.paths, &backends->allowed) != FAR_OK)
        return FAR_FAIL(FAR_ERR_INVALID, "paths (FARCOPY_PATHS): %s", far_last_error());
    for (unsigned i = 0; i < backends->count; i++)
        FAR_TRY(open_slot(agent, i));
    return FAR_OK;
}

far_status far_backends_require(far_agent *agent, const char *name)
{
    const far_backend_slot *slot = far_backends_find(&agent->backends, name);
    if (!slot)
        return FAR_OK;
    unsigned index = (unsigned)(slot - agent->backends.slots);
    agent->backends.slots[index].required = true;
    return open_slot(agent, index);
}

void far_backends_summarize(const far_backends *backends, char *text, size_t size)
{
    text[0] = '\0';
    for (const far_backend_slot *slot = backends->slots; slot < backends->slots + backends->count;
         slot++)
        for (unsigned path = 0; slot->open && path < slot->path_count; path++) {
            if (!(far_paths_of(slot, backends->allowed) >> path & 1) && !slot->required)
                continue;
            char detail[sizeof slot->unavailable_reason];
            bool network = slot->table->flags & FAR_BACKEND_NETWORK &&
                           slot->table->probe(slot->state, path, detail, sizeof detail);
            size_t used = strlen(text);
            (void)snprintf(text + used, size - used, "%s%s%s%s%s", used ? ", " : "",
                           slot->table->paths[path], network ? " (" : "", network ? detail : "",
                           network ? ")" : "");
        }
}

void far_backends_close(far_agent *agent)
{
    for (unsigned i = agent->backends.count; i-- > 0;) {
        far_backend_slot *slot = &agent->backends.slots[i];
        if (slot->open)
            slot->table->close(slot->state);
    }
    if (agent->backends.work_threads)
        far_pool_destroy(agent->backends.work_threads);
    far_backend_options_release(&agent->backends);
}

far_status far_agent_check_fork(const far_agent *agent)
{
    return far_fork_check(agent->fork_epoch);
}

const far_backend_slot *far_backends_find(const far_backends *backends, const char *name)
{
    for (unsigned i = 0; i < backends->count; i++)
        if (strcmp(backends->slots[i].table->name, name) == 0)
            return &backends->slots[i];
    return NULL;
}

far_status far_agent_backend_state(far_agent *agent, const char *name, void **state)
{
    FAR_CHECK_HANDLE(agent);
    const far_backend_slot *slot = far_backends_find(&agent->backends, name);
    if (!slot)
        return FAR_FAIL(FAR_ERR_NO_PATH, "there is no backend %s", name);
    if (!slot->open)
        return FAR_FAIL(FAR_ERR_NO_PATH, "this agent cannot use %s: %s", name,
                        *slot->unavailable_reason ? slot->unavailable_reason
                                                  : "it is not among paths (FARCOPY_PATHS)");
    *state = slot->state;
    return FAR_OK;
}

far_status far_agent_path(far_agent *agent, size_t index, far_path_info *info)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(info);
    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (index >= slot->first_path + slot->path_count)
            continue;
        unsigned path = (unsigned)index - slot->first_path;
        far_path_info ours = {.name = slot->table->paths[path], .backend = slot->table->name};
        bool allowed = agent->backends.allowed >> index & 1;
        if (!allowed && !slot->required)
            (void)snprintf(ours.detail, sizeof ours.detail, "not among paths (FARCOPY_PATHS)");
        else if (!slot->open)
            memcpy(ours.detail, slot->unavailable_reason, sizeof ours.detail);
        else
            ours.available =
                slot->table->probe(slot->state, path, ours.detail, sizeof ours.detail) && allowed;
        return far_sized_write(info, &ours, sizeof ours, "far_path_info");
    }
    return FAR_FAIL(FAR_ERR_NOT_FOUND, "there is no path numbered %zu", index);
}
