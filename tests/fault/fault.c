#include "fault/fault.h"

#include "harness/test.h"

#include <dlfcn.h>

fault_control *fault_install(const char *below, unsigned noise)
{
    const char *folder = test_text("%s/backends", test_program_directory());
    test_setenv("FARCOPY_BACKEND_DIR", folder);
    test_setenv(FAULT_BELOW, below);
    test_setenv(FAULT_NOISE, test_text("%u", noise));

    void *library = dlopen(test_text("%s/fault.so", folder), RTLD_NOW);
    fault_control *control = library ? dlsym(library, "fault_switches") : NULL;
    check_that(control, "%s", dlerror());
    fault_inject(control, FAULT_NONE, 0, 0);
    control->routing = FAULT_ROUTE;
    control->on_notifications = false;
    return control;
}

void fault_inject(fault_control *control, fault_action action, int64_t skip_count,
                  int64_t inject_count)
{
    control->injected = 0;
    control->skip_count = skip_count;
    control->inject_count = inject_count;
    control->action = action;
}
