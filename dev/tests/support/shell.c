#include "dev/tests/support/shell.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "moe/base/random.h"
#include "moe/base/threads.h"

enum { TEXT_SIZE = 20000, HANG_SECONDS = 300, MOST_COMMANDS = 64 };

static struct {
    char *project, *programs, *path;
    void **owned;
    int owned_count;
    pid_t running[MOST_COMMANDS];
} folder;

static void require(bool ok, const char *what) {
    if (!ok) fail("the tests cannot %s: %s", what, strerror(errno));
}

void *until_test_ends(void *memory) {
    folder.owned = reallocate(folder.owned, folder.owned_count + 1, sizeof(void *));
    return folder.owned[folder.owned_count++] = memory;
}

// ----------------------------------------------------------------------------------------------------------
// Files and text

static const char *read_all(int fd, size_t *size) {
    char *text = NULL, block[4096];
    size_t length = 0;
    FILE *out = open_string(&text, &length);
    for (ssize_t got; fd >= 0 && (got = read(fd, block, sizeof block)) > 0;) fwrite(block, 1, got, out);
    close_string(out);
    if (fd >= 0) close(fd);
    if (size) *size = length;
    return until_test_ends(text);
}

const char *read_file(const char *path, size_t *size) {
    return read_all(open(path, O_RDONLY | O_CLOEXEC), size);
}

void write_file(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "w");
    require(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0, "write a file");
}

bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool same_bytes(const char *path, const char *other) {
    size_t size = 0, other_size = 0;
    const char *a = read_file(path, &size), *b = read_file(other, &other_size);
    return size > 0 && size == other_size && memcmp(a, b, size) == 0;
}

bool contains(const char *text, const char *phrases) {
    for (size_t length;; phrases += length + 1) {
        length = strcspn(phrases, "|");
        if (!memmem(text, strlen(text), phrases, length)) return false;
        if (!phrases[length]) return true;
    }
}

int occurrences(const char *text, const char *phrase) {
    int count = 0;
    for (; (text = strstr(text, phrase)); text += strlen(phrase)) count++;
    return count;
}

double number_after(const char *text, const char *phrase) {
    const char *found = strstr(text, phrase);
    return found ? strtod(found + strlen(phrase), NULL) : NAN;
}

// ----------------------------------------------------------------------------------------------------------
// The folder

static void write_sentences(const char *path) {
    static const char *const words[][4] = {{"The router ", "An expert ", "Each token ", "One layer "},
                                           {"picks ", "drops ", "weighs ", "follows "},
                                           {"a small ", "the first ", "every busy ", "no idle "},
                                           {"gate.\n", "batch.\n", "matrix.\n", "kernel.\n"}};
    char text[TEXT_SIZE + 16], *end = text;
    for (int i = 0; end < text + TEXT_SIZE; i++) end = stpcpy(end, words[i % 4][hash(0, i) % 4]);
    write_file(path, text, TEXT_SIZE);
}

void shell_enter(void) {
    const char *temporary = getenv("TMPDIR");
    char *self = until_test_ends(realpath(program_path(), NULL));
    require(self, "find their own program");
    folder.programs = dirname(self);
    folder.project = until_test_ends(getcwd(NULL, 0));
    folder.path = until_test_ends(format("%s/test_moe.XXXXXX", temporary ? temporary : "/tmp"));
    require(folder.project && mkdtemp(folder.path) && chdir(folder.path) == 0, "make their folder");
    write_sentences("text.txt");
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

void shell_leave(void) {
    alarm(0);
    require(chdir(folder.project) == 0, "leave their folder");
    require(nftw(folder.path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0, "remove their folder");
    for (int i = 0; i < folder.owned_count; i++) free(folder.owned[i]);
    free(folder.owned);
    memset(&folder, 0, sizeof folder);
}

// ----------------------------------------------------------------------------------------------------------
// Commands

// The trainer starts a second time unless it finds this set, and AddressSanitizer is slow to start.
#ifdef __SANITIZE_ADDRESS__
#define WAIT_POLICY "export OMP_WAIT_POLICY=passive GOMP_SPINCOUNT=3000\n"
#else
#define WAIT_POLICY "unset OMP_WAIT_POLICY\n"
#endif

// What the shell runs ahead of each command. A sanitizer's own status is 1, which is also a clean refusal's.
// The limit on processor time ends a job that outlives the tests.
#define PRELUDE                                                                            \
    "export PATH=\"$1:$PATH\" PROJECT=\"$2\" ASAN_OPTIONS=exitcode=%d OMP_NUM_THREADS=1; " \
    "export UBSAN_OPTIONS=$ASAN_OPTIONS TERM=xterm; unset NO_COLOR; ulimit -t %d; shift 2; " WAIT_POLICY

static void end_hung_commands(int number) {
    for (int i = 0; i < MOST_COMMANDS; i++) {
        if (folder.running[i]) kill(folder.running[i], number);
    }
}

// The place of this command in the list, or a free place for 0.
static pid_t *place_of(pid_t id) {
    for (int i = 0; i < MOST_COMMANDS; i++) {
        if (folder.running[i] == id) return &folder.running[i];
    }
    fail("the tests have lost track of their commands");
}

// Takes over both outputs. fork would copy the page tables, which a sanitizer makes very large.
static pid_t spawn(const char *command, int out, int err) {
    extern char **environ;
    test_context("%s", command);
    require(out >= 0 && err >= 0, "open a command's output");
    char *script = until_test_ends(format(PRELUDE "%s", SANITIZER_STATUS, HANG_SECONDS, command));
    char *arguments[] = {"sh", "-c", script, "sh", folder.programs, folder.project, NULL};
    posix_spawn_file_actions_t outputs;
    posix_spawn_file_actions_init(&outputs);
    posix_spawn_file_actions_adddup2(&outputs, out, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&outputs, err, STDERR_FILENO);
    pid_t *id = place_of(0);
    errno = posix_spawn(id, "/bin/sh", &outputs, NULL, arguments, environ);
    require(errno == 0, "start a shell");
    posix_spawn_file_actions_destroy(&outputs);
    close(out);
    close(err);
    signal(SIGALRM, end_hung_commands);
    alarm(HANG_SECONDS);
    return *id;
}

static int wait_for(pid_t id) {
    int status = 0;
    require(waitpid(id, &status, 0) == id, "wait for a command");
    *place_of(id) = 0;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static int create(const char *path) {
    return open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
}

static Outcome run(const char *command) {
    int status = wait_for(spawn(command, create(".out"), create(".err")));
    return (Outcome){status, read_file(".out", NULL), read_file(".err", NULL)};
}

// Replaces a function's last named parameter, a printf format, by the text that it describes.
#define EXPAND(command)                                                        \
    do {                                                                       \
        va_list arguments;                                                     \
        va_start(arguments, command);                                          \
        char *text = NULL;                                                     \
        require(vasprintf(&text, command, arguments) >= 0, "build a command"); \
        va_end(arguments);                                                     \
        (command) = until_test_ends(text);                                     \
    } while (0)

Outcome shell(const char *command, ...) {
    EXPAND(command);
    return run(command);
}

Outcome succeeded(Outcome got) {
    check(got.status == 0, __FILE__, __LINE__, "expected status 0, found %d:\n%.2000s", got.status, got.err);
    return got;
}

Outcome succeeds(const char *command, ...) {
    EXPAND(command);
    return succeeded(run(command));
}

void refuses(int status, const char *phrases, const char *command, ...) {
    EXPAND(command);
    Outcome got = run(until_test_ends(format(MAY_LEAK "%s", command)));
    const char *error = strstr(got.err, "error: ");
    check(got.status == status && error && contains(error, phrases), __FILE__, __LINE__,
          "expected status %d and '%s', found %d:\n%.2000s", status, phrases, got.status, got.err);
}

Outcome on_terminal(const char *command, ...) {
    EXPAND(command);
    int screen = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    require(screen >= 0 && grantpt(screen) == 0 && unlockpt(screen) == 0, "open a pseudo-terminal");
    int terminal = open(ptsname(screen), O_RDWR | O_NOCTTY | O_CLOEXEC);
    ioctl(terminal, TIOCSWINSZ, &(struct winsize){.ws_row = 24, .ws_col = 80});
    pid_t id = spawn(command, terminal, dup(terminal));
    const char *shown = read_all(screen, NULL);
    return (Outcome){wait_for(id), shown, ""};
}

pid_t job_start(const char *command, ...) {
    EXPAND(command);
    return spawn(until_test_ends(format("exec %s", command)), create(".job.out"), create(".job.err"));
}

bool job_await_file(pid_t job, const char *path, size_t size) {
    for (;; usleep(200)) {
        siginfo_t end = {0};
        require(waitid(P_PID, job, &end, WEXITED | WNOHANG | WNOWAIT) == 0, "watch a job");
        struct stat status;
        if (stat(path, &status) == 0 && (size_t)status.st_size >= size) return true;
        if (end.si_pid) return false;
    }
}

Outcome job_finish(pid_t job) {
    int status = wait_for(job);
    return (Outcome){status, read_file(".job.out", NULL), read_file(".job.err", NULL)};
}
