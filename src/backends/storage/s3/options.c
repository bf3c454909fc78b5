#include "backends/storage/s3/options.h"

#include <farcopy/backend/common.h>

const far_option far_s3_options[FAR_S3_OPTIONS + 1] = {
    [FAR_S3_CONNECTIONS] = {"s3_connections", "FARCOPY_S3_CONNECTIONS", FAR_OPTION_COUNT, false, 1,
                            4096, "64", "requests in flight to each bucket"},
    [FAR_S3_PART_SIZE] =
        {"s3_part_size", "FARCOPY_S3_PART_SIZE", FAR_OPTION_SIZE, false, 64 * FAR_KIB, 5 * FAR_GIB,
         "16MiB", "the most in a ranged read, and in a part of a write, which has at least 5MiB"},
    [FAR_S3_THREADS] = {"s3_threads", "FARCOPY_S3_THREADS", FAR_OPTION_COUNT, false, 1, 256, "",
                        "threads that run the requests; unset: as many as `threads`"},
};
