#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "moe/base/machine.h"
#include "moe/base/threads.h"
#include "moe/commands/commands.h"
#include "moe/ranks/launcher.h"

// After `2>&-`, the next file to be opened would get number 2, and with it everything meant for standard
// error. A read-only /dev/null holds each such place, so that a write still fails as it would have.
static void hold_closed_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) != fd) fail("cannot open /dev/null");
    }
}

// `train_moe split`, by which data/prepare.py follows the trainers' rule for names. It reads paths that each
// end with a NUL, and prints a line for each.
static int print_splits(void) {
    static const char *const names[] = {"train", "train", [VAL_SPLIT] = "val", [TEST_SPLIT] = "test"};
    Data list = {0};
    char *path = NULL;
    for (size_t room = 0; getdelim(&path, &room, 0, stdin) > 0;)
        data_append(&list, (DataFile){.path = format("%s", path)});
    split_by_name(list.files, list.file_count);
    for (int i = 0; i < list.file_count; i++) puts(names[list.files[i].split]);
    free(path);
    data_close(&list);
    return 0;
}

int moe_main(const Backend *backend, int argc, char **argv) {
    static void (*const commands[])(Session *) = {
        [TRAIN] = train, [EVAL] = evaluate,   [SAMPLE] = sample,
        [DUMP] = dump,   [INSPECT] = inspect, [DESCRIBE] = describe};
    hold_closed_streams();
    if (argc == 2 && strcmp(argv[1], "split") == 0) return print_splits();
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    signal(SIGXFSZ, SIG_IGN);  // a file size limit is then a write error like any other
    Session s = {.backend = backend, .o = options_parse(argc, argv)};
    threads_wait_passively(argv);
    threads_set_count(s.o.threads, core_limit("").amount);
    if (!backend->several_ranks && launcher_count() > 1) {
        usage_error(
            "this trainer runs as one process, and was started as one of %d. "
            "Several ranks need train_moe_cuda, built with NCCL",
            launcher_count());
    }
    ranks_join();
    Command command = s.o.command;
    if (command == DESCRIBE) s.o.command = TRAIN;  // it settles all that training would, and creates no model
    if (command != TRAIN) session_open(&s);        // train must first take its folder
    if (s.o.command != TRAIN) session_load(&s);
    commands[command](&s);
    if (fflush(stdout) != 0 || ferror(stdout)) fail("cannot write to standard output: %s", strerror(errno));
    session_close(&s);
    ranks_leave();
    return 0;
}
