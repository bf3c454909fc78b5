#include "ofi/hosts.h"

#include "harness/test.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *make_folder(const char *parent, const char *name)
{
    const char *path = test_text("%s/%s", parent, name);
    check(mkdir(path, 0700) == 0 || errno == EEXIST);
    return path;
}

void host_with(const char *card)
{
    bool cxi = strcmp(card, "cxi") == 0;
    const char *root = make_folder(test_directory(), card);
    const char *class = make_folder(make_folder(root, "class"), cxi ? "cxi" : "infiniband");
    const char *device = make_folder(make_folder(class, cxi ? "cxi0" : "rdmap0s0"), "device");
    check(symlink(cxi ? "../../bus/pci/drivers/cxi_ss1" : "../../bus/pci/drivers/efa",
                  test_text("%s/driver", device)) == 0 ||
          errno == EEXIST);
    test_setenv("SYSFS_PATH", root);
    test_setenv("STANDIN_FABRIC", card);
    test_setenv("FI_PROVIDER", NULL);
}
