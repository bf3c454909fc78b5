/* Takes the place of cufile.c in a build without its header. */
#include "backends/storage/gds/vendor.h"

static far_status load(far_gds_caps *caps)
{
    (void)caps;
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this build has no cuFile");
}

const far_gds_vendor far_cufile = {.load = load};
