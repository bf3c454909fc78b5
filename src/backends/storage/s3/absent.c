/* A build without libcurl's headers: the path keeps its name, and says why it is missing. */
#include "backends/storage/s3/options.h"

#include <farcopy/backend/common.h>
#include <farcopy/backend/table.h>
#include <farcopy/object.h>

#define UNUSED __attribute__((unused))

static far_status refuse(void)
{
    return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                    "farcopy was built without the headers of libcurl 7.87 or later");
}

far_status far_bucket_create(UNUSED const char *name, UNUSED const far_bucket_options *options,
                             UNUSED far_bucket **bucket)
{
    return refuse();
}

far_status far_bucket_release(UNUSED far_bucket *bucket)
{
    return refuse();
}

far_status far_object_register(UNUSED far_agent *agent, UNUSED far_bucket *bucket,
                               UNUSED const char *key, UNUSED const far_object_options *options,
                               UNUSED far_region **region)
{
    return refuse();
}

far_status far_object_query(UNUSED far_agent *agent, UNUSED far_bucket *bucket,
                            UNUSED const char *const *keys, UNUSED size_t count,
                            UNUSED const far_object_query_options *options,
                            UNUSED far_object_info *infos)
{
    return refuse();
}

static far_status open_backend(UNUSED far_agent *agent, UNUSED unsigned index,
                               UNUSED uint32_t allowed, UNUSED void **state)
{
    return refuse();
}

const far_backend far_s3_backend = {
    .version = FAR_BACKEND_VERSION,
    .size = sizeof(far_backend),
    .name = "s3",
    .paths = (const char *const[]){"s3", NULL},
    .priority = 60,
    .remote_kinds = FAR_KIND_BIT(FAR_KIND_OBJECT),
    .options = far_s3_options,
    .open = open_backend,
};
