/* Takes the place of cufile.c in a build without its header. */
#include "backends/gds/vendor.h"

static far_status load(far_gds_facts *facts)
{
    (void)facts;
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this build has no cuFile");
}

const far_gds_vendor far_cufile = {.load = load};
