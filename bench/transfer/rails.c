#include "transfer/rails.h"

#include "json.h"

#include <farcopy/network.h>

#include <stdlib.h>

enum { MAX_RAILS = 64 };

static void write_rail(FILE *stream, const far_rail_info *rail)
{
    struct json object = json_begin(stream);
    json_text(&object, "name", rail->name);
    json_text(&object, "path", rail->path);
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
        bench_add_note(row, "rail %s: %s, %.3f GB so far, estimated %.3f GB/s", rail->name,
                       rail->up ? "up" : "down", (double)rail->bytes / 1e9,
                       (double)rail->speed / 1e9);
    }
    (void)fputc(']', stream);
    bool written = fclose(stream) == 0;
    if (written)
        bench_add_json(row, "rails", text);
    free(text);
    return written ? FAR_OK : FAR_FAIL_MEMORY("the rails");
}
