/* The calls of the parts that a source tree may lack. */
#include <farcopy/backend.h>
#include <farcopy/file.h>
#include <farcopy/network.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define ABSENT(name, ...)                                                                          \
    far_status name(__VA_ARGS__)                                                                   \
    {                                                                                              \
        return far_fail(FAR_ERR_UNSUPPORTED, "this build lacks " #name);                           \
    }

// NOLINTBEGIN
#ifdef LACKS_far_file_open
ABSENT(far_file_register, far_agent *a, int b, const far_file_options *c, far_region **d)
ABSENT(far_file_open, far_agent *a, const char *b, const far_file_options *c, far_region **d)
ABSENT(far_file_query, const char *const *a, size_t b, far_file_info *c)
#endif
#ifdef LACKS_far_agent_rails
ABSENT(far_agent_rails, far_agent *a, far_peer *b, far_rail_info *c, size_t d, size_t *e)
#endif
#ifdef LACKS_far_agent_metrics
ABSENT(far_agent_metrics, far_agent *a, char **b)
#endif
#ifdef LACKS_far_listener_create
ABSENT(far_listener_create, far_agent *a, const far_listener_options *b, far_listener **c)
ABSENT(far_listener_release, far_listener *a)
ABSENT(far_listener_port, const far_listener *a, uint32_t *b)
ABSENT(far_listener_publish, far_listener *a, const void *b, size_t c)
ABSENT(far_listener_receive, far_listener *a, uint64_t b, void **c, size_t *d)
ABSENT(far_metadata_fetch, const char *a, uint32_t b, const far_fetch_options *c, void **d,
       size_t *e)
ABSENT(far_metadata_send, const char *a, uint32_t b, const far_fetch_options *c, const void *d,
       size_t e)
#endif
// NOLINTEND
