/* The options of the s3 path. A build without the path takes them too. */
#ifndef FAR_STORAGE_S3_OPTIONS_H
#define FAR_STORAGE_S3_OPTIONS_H

#include <farcopy/backend/options.h>

enum { FAR_S3_CONNECTIONS, FAR_S3_PART_SIZE, FAR_S3_THREADS, FAR_S3_OPTIONS };

extern const far_option far_s3_options[FAR_S3_OPTIONS + 1];

#endif
