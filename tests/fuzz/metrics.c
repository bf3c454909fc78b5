/* The metrics that `farcopy top` reads from an agent, and the rows that it makes of them. */
#include "../../cli/activity.h"
#include "fuzz/fuzz.h"

#include <farcopy/network.h>

#include <stdlib.h>
#include <string.h>

void fuzz_prepare(void)
{
    static const char more[] = "# HELP f h\n"
                               "farcopy_transfer_duration_seconds_bucket{path=\"p\",le=\"1\"} 2\n"
                               "farcopy_peer_bytes_total{peer=\"a\\\"\",incarnation=\"1\"} 3\n"
                               "farcopy_rail_up{rail=\"r\",incarnation=\"1\",path=\"p\"} 1\n";
    char *text;
    far_agent *agent = fuzz_agent("fuzzed");
    require(far_agent_metrics(agent, &text) == FAR_OK);
    fuzz_seed(text, strlen(text));
    fuzz_seed(more, strlen(more));
    far_free(text);
    require(far_agent_destroy(agent) == FAR_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    char *text = strndup((const char *)bytes, length);
    struct samples samples = {0};
    struct activity activity = {0};
    require(text && samples_parse(text, &samples) == FAR_OK);
    samples_compare(&samples, &samples);
    require(activity_of(&samples, 1, &activity) == FAR_OK && activity.count <= samples.count);
    for (size_t i = 0; i < activity.count; i++)
        require(!strpbrk(activity.rows[i].name, "\n\033"));
    free(activity.rows);
    samples_free(&samples);
    free(text);
    return 0;
}
