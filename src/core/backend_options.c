/* The options that backends declare for themselves. */
#include "core/agent.h"
#include "util/options.h"

#include <stdlib.h>
#include <string.h>

#define PREFIX "FARCOPY_"

static size_t count_options(const far_backend_slot *slot)
{
    size_t count = 0;
    while (slot->table->options[count].name)
        count++;
    return count;
}

static bool is_well_formed(const far_option *option)
{
    if (!*option->name || !option->variable || !option->preset || !option->help ||
        (unsigned)option->type > FAR_OPTION_SWITCH ||
        strncmp(option->variable, PREFIX, strlen(PREFIX)) != 0)
        return false;
    const char *capital = option->variable + strlen(PREFIX);
    for (const char *letter = option->name; *letter; letter++)
        if (*capital++ != (*letter >= 'a' && *letter <= 'z' ? *letter - 'a' + 'A' : *letter))
            return false;
    return !*capital;
}

static bool is_unique(const far_backends *backends, const far_option *option)
{
    unsigned found = far_options_include(option->name);
    for (unsigned i = 0; i < backends->count; i++)
        for (const far_option *other = backends->tables[i].options; other->name; other++)
            found += strcmp(other->name, option->name) == 0;
    return found == 1;
}

static far_status resolve_slot(const far_backends *backends, far_backend_slot *slot)
{
    size_t count = count_options(slot);
    if (count && !(slot->option_values = calloc(count, sizeof *slot->option_values)))
        return FAR_FAIL_MEMORY("the options");
    for (size_t i = 0; i < count; i++) {
        const far_option *option = &slot->table->options[i];
        if (!is_well_formed(option))
            return FAR_FAIL(
                FAR_ERR_INVALID,
                "the option '%s' of the backend %s needs a type, a default, a help text, "
                "and a variable that is " PREFIX " and its name in capitals",
                option->name, slot->table->name);
        if (!is_unique(backends, option))
            return FAR_FAIL(FAR_ERR_INVALID, "the option '%s' of the backend %s has another's name",
                            option->name, slot->table->name);
        FAR_TRY(far_option_resolve(option, (far_option_value){0}, &slot->option_values[i]));
    }
    return FAR_OK;
}

far_status far_backend_options_resolve(far_backends *backends)
{
    for (unsigned i = 0; i < backends->count; i++)
        FAR_TRY(resolve_slot(backends, &backends->slots[i]));
    return FAR_OK;
}

void far_backend_options_release(far_backends *backends)
{
    for (far_backend_slot *slot = backends->slots; slot < backends->slots + backends->count;
         slot++) {
        for (size_t i = 0; slot->option_values && slot->table->options[i].name; i++)
            if (slot->table->options[i].type == FAR_OPTION_TEXT)
                free((void *)slot->option_values[i].text);
        free(slot->option_values);
    }
}

const far_option_value *far_backend_options(const far_agent *agent, unsigned index)
{
    return agent->backends.slots[index].option_values;
}

far_status far_agent_option(far_agent *agent, size_t index, far_option_info *info)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(info);
    size_t first = far_options_count();
    if (index < first)
        return far_option_describe(&agent->options, index, info);
    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (index - first < count_options(slot))
            return far_option_write_info(&slot->table->options[index - first],
                                         slot->option_values[index - first], info);
        first += count_options(slot);
    }
    return FAR_FAIL(FAR_ERR_NOT_FOUND, "there are %zu options", first);
}
