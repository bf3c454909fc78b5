/* The subcommands. Each takes the arguments after its name and returns the exit code. */
#ifndef CLI_COMMAND_H
#define CLI_COMMAND_H

enum exit_code {
    EXIT_DONE = 0,
    EXIT_FAILED = 1,
    EXIT_USAGE = 2,
    EXIT_UNVERIFIED = 3, /* a benchmark found a wrong byte */
};

int command_info(int count, char **arguments);
int command_top(int count, char **arguments);
int command_metrics(int count, char **arguments);
int command_ping(int count, char **arguments);
int command_bench(int count, char **arguments);

/* These print far_last_error() and return the exit code. command_misused also suggests running
 * `command` with --help. */
int command_failed(void);
int command_misused(const char *command);

#endif
