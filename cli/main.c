/* The `farcopy` command. */
#include "command.h"

#include <farcopy/backend/common.h>

#include <stdio.h>
#include <string.h>

static const char usage[] =
    "Usage: farcopy COMMAND [FLAGS]\n"
    "\n"
    "Commands:\n"
    "  info            list the paths, and whether each works on this host\n"
    "  ping HOST:PORT  try each path to another host, and say what to change\n"
    "  top             watch this user's agents on this host\n"
    "  metrics         print their counters for Prometheus\n"
    "  bench SCENARIO  measure farcopy beside the best plain method\n"
    "\n"
    "Flags:\n"
    "  --help          print this, or after a command its own flags\n"
    "  --version       print the version\n"
    "\n"
    "Exit codes: 0 done, 1 failed, 2 bad usage, 3 a benchmark found a wrong byte.\n";

int command_failed(void)
{
    (void)fprintf(stderr, "farcopy: %s\n", far_last_error());
    return EXIT_FAILED;
}

int command_misused(const char *command)
{
    (void)fprintf(stderr, "farcopy: %s\nTry '%s --help'.\n", far_last_error(), command);
    return EXIT_USAGE;
}

static int dispatch(const char *name, int count, char **arguments)
{
    static const struct {
        const char *name;
        int (*run)(int count, char **arguments);
    } commands[] = {{"info", command_info},
                    {"ping", command_ping},
                    {"top", command_top},
                    {"metrics", command_metrics},
                    {"bench", command_bench}};
    for (size_t i = 0; i < FAR_COUNT(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(count, arguments);

    bool help = strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0;
    if (!help && strcmp(name, "--version") != 0) {
        far_fail(FAR_ERR_INVALID, "unknown %s '%s'", *name == '-' ? "flag" : "command", name);
        return command_misused("farcopy");
    }
    if (count > 0) {
        far_fail(FAR_ERR_INVALID, "unexpected argument '%s'", arguments[0]);
        return command_misused("farcopy");
    }
    if (help)
        printf("%s", usage);
    else
        printf("farcopy %s\n", far_version());
    return EXIT_DONE;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        (void)fputs(usage, stderr);
        return EXIT_USAGE;
    }
    int code = dispatch(argv[1], argc - 2, argv + 2);
    if ((fflush(stdout) != 0 || ferror(stdout)) && code == EXIT_DONE) {
        far_fail(FAR_ERR_IO, "cannot write the output");
        return command_failed();
    }
    return code;
}
