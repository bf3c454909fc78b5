/* `farcopy info`: what an agent made here and now can do. */
#include "command.h"
#include "flags.h"
#include "json.h"

#include <farcopy/file.h>

#include <stdlib.h>
#include <string.h>

static struct flag_value want_options;
static struct flag_value want_json;

static const struct flag flags[] = {
    {"options", FLAG_SWITCH, &want_options,
     .help = "list the options and their values in place of the paths"},
    {"json", FLAG_SWITCH, &want_json, .help = "print one JSON object a line"},
    {0},
};

static void print_path(const far_path_info *path)
{
    if (!want_json.given) {
        printf("%-8s %-8s %-6s %s\n", path->name, path->backend, path->available ? "yes" : "no",
               path->detail);
        return;
    }
    struct json row = json_begin(stdout);
    json_text(&row, "path", path->name);
    json_text(&row, "backend", path->backend);
    json_flag(&row, "available", path->available);
    json_text(&row, "detail", path->detail);
    json_end(&row);
    putchar('\n');
}

/* cuFile is initialized by the first transfer, and only then is it known whether cuFile works and
 * uses DMA. So this function reads a byte of the program's own file, and ignores the result. */
static void start_gds(far_agent *agent)
{
    static char byte;
    far_file_options opening = {.size = sizeof opening, .flags = FAR_FILE_READ_ONLY, .id = 1};
    far_transfer_options options = {
        .size = sizeof options, .remote_kind = FAR_KIND_FILE, .paths = "gds"};
    far_region *file;
    far_transfer *transfer;
    if (far_file_open(agent, "/proc/self/exe", &opening, &file) != FAR_OK)
        return;
    if (far_transfer_create(agent, FAR_READ, &(far_block){(uintptr_t)&byte, 1, 0}, NULL,
                            &(far_block){0, 1, opening.id}, 1, &options, &transfer) == FAR_OK) {
        if (far_transfer_post(transfer) == FAR_OK)
            (void)far_transfer_wait(transfer, FAR_FOREVER);
        (void)far_transfer_release(transfer);
    }
    (void)far_region_deregister(file);
}

static far_status list_paths(far_agent *agent)
{
    if (!want_json.given)
        printf("farcopy %s\n\n%-8s %-8s %-6s %s\n", far_version(), "path", "backend", "works",
               "detail");
    for (size_t i = 0;; i++) {
        far_path_info path = FAR_INIT(path);
        far_status status = far_agent_path(agent, i, &path);
        if (status == FAR_OK && path.available && strcmp(path.name, "gds") == 0) {
            start_gds(agent);
            status = far_agent_path(agent, i, &path);
        }
        if (status != FAR_OK)
            return status == FAR_ERR_NOT_FOUND ? FAR_OK : status;
        print_path(&path);
    }
}

static void print_option(const far_option_info *option)
{
    if (!want_json.given) {
        printf("%s=%s\n    %s (%s%s%s)\n", option->variable, option->value, option->help,
               option->type, *option->preset ? ", default " : "", option->preset);
        return;
    }
    struct json row = json_begin(stdout);
    json_text(&row, "option", option->name);
    json_text(&row, "variable", option->variable);
    json_text(&row, "type", option->type);
    json_text(&row, "default", option->preset);
    json_text(&row, "value", option->value);
    json_text(&row, "help", option->help);
    json_end(&row);
    putchar('\n');
}

static far_status list_options(far_agent *agent)
{
    for (size_t i = 0;; i++) {
        far_option_info option = FAR_INIT(option);
        far_status status = far_agent_option(agent, i, &option);
        if (status != FAR_OK)
            return status == FAR_ERR_NOT_FOUND ? FAR_OK : status;
        print_option(&option);
    }
}

int command_info(int count, char **arguments)
{
    if (flags_ask_for_help(count, arguments)) {
        printf("Usage: farcopy info [FLAGS]\n\n"
               "Lists each path, whether it works on this host, and why not.\n\n");
        flags_print_help(flags);
        return EXIT_DONE;
    }
    if (flags_parse((const struct flag *[]){flags, NULL}, count, arguments) != FAR_OK)
        return command_misused("farcopy info");

    /* NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread yet */
    (void)setenv("CUFILE_LOGFILE_PATH", "/dev/null", 0); /* or cuFile leaves a log in this folder */
    far_agent *agent;
    if (far_agent_create("farcopy-info", NULL, &agent) != FAR_OK)
        return command_failed();
    far_status status = want_options.given ? list_options(agent) : list_paths(agent);
    int code = status == FAR_OK ? EXIT_DONE : command_failed();
    return far_agent_destroy(agent) == FAR_OK ? code : command_failed();
}
