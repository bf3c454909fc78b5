#include "transfer/rails.h"

#include "json.h"

#include <farcopy/network.h>

#include <stdlib.h>
#include <string.h>

enum { MAX_RAILS = 64 };

static bool uses_cards(const char *path)
{
    return strcmp(path, "tcp") != 0;
}

static void write_rail(FILE *stream, const far_rail_info *rail)
{
    struct json object = json_begin(stream);
    json_text(&object, "name", rail->name);
    json_text(&object, "path", rail->path);
    const char *arrow = strchr(rail->name, '>');
    if (arrow && uses_cards(rail->path)) {
        char local[sizeof rail->name];
        (void)snprintf(local, sizeof local, "%.*s", (int)(arrow - rail->name), rail->name);
        json_text(&object, "card", local);
        json_text(&object, "peer_card", arrow + 1);
    }
    json_text(&object, "state", rail->up ? "up" : "down");
    json_number(&object, "bytes", (double)rail->bytes);
    json_number(&object, "bytes_per_second", (double)rail->speed);
    json_number(&object, "failures", (double)rail->failures);
    json_end(&object);
}

far_status rails_describe(far_agent *agent, far_peer *peer, struct bench_row *row)
{
    far_rail_info rails[MAX_RAILS] = {FAR_INIT(rails[0])};
    size_t count = 0;
    FAR_TRY(far_agent_rails(agent, peer, rails, MAX_RAILS, &count));
    if (count == 0)
        return FAR_OK;

    char *text = NULL;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    if (!stream)
        return FAR_FAIL_MEMORY("the rails");
    for (size_t i = 0; i < far_min(count, MAX_RAILS); i++) {
        const far_rail_info *rail = &rails[i];
        (void)fputs(i ? ", " : "[", stream);
        write_rail(stream, rail);
        bench_add_note(row, "rail %s: %s, %s, %.3f GB so far, estimated %.3f GB/s", rail->name,
                       rail->path, rail->up ? "up" : "down", (double)rail->bytes / 1e9,
                       (double)rail->speed / 1e9);
    }
    (void)fputc(']', stream);
    bool written = fclose(stream) == 0;
    if (written)
        bench_add_json(row, "rails", text);
    free(text);
    return written ? FAR_OK : FAR_FAIL_MEMORY("the rails");
}

/* On a path with cards, staging is the only fallback. */
void rails_describe_gpus(const struct plan *plan, const char *path, bool fallback,
                         struct bench_row *row)
{
    if (!plan_uses_gpu(plan))
        return;
    bool direct = uses_cards(path) && !fallback;
    char here[32] = "host memory";
    if (memory_kinds[plan->setup.memory].local == POOL_GPU) {
        (void)snprintf(here, sizeof here, "GPU %" PRIu64, plan->setup.local_gpu);
        bench_add_number(row, "gpu", (double)plan->setup.local_gpu);
    }
    bench_add_number(row, "peer_gpu", (double)plan->setup.remote_gpu);
    bench_add_json(row, "gpu_direct", direct ? "true" : "false");
    bench_add_note(row, "%s here, GPU %" PRIu64 " at the peer: %s", here, plan->setup.remote_gpu,
                   direct ? "reached directly" : "staged through host memory");
}
