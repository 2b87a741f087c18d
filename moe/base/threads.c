#include "moe/base/threads.h"

#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "moe/base/util.h"

#ifdef __linux__
#include <sys/auxv.h>

const char *program_path(void) {
    return (const char *)getauxval(AT_EXECFN);  // NOLINT(performance-no-int-to-ptr)
}
#else
#include <mach-o/dyld.h>

const char *program_path(void) {
    static char path[4096];
    return _NSGetExecutablePath(path, &(uint32_t){sizeof path}) == 0 ? path : "";
}
#endif

static bool is_set(const char *variable) {
    const char *value = getenv(variable);
    return value && *value;
}

// Left to itself, OpenMP has a waiting thread spin. When another program wants a core, the spinning thread
// then uses up the time of the thread that it is waiting for, and two threads are far slower than one.
// Only the environment changes that, and gcc's OpenMP has read it before main. Hence the exec, which keeps
// the process id, the open files and the ignored signals, so that a launcher or nohup notices nothing.
//
// A wake-up costs some tens of microseconds, which would be a tenth of a small model's step. So a thread
// spins for about that long first, and threads_keep_pace stops the spinning when it does harm.
void threads_wait_passively(char **argv) {
    if (!HAS_OPENMP || is_set("OMP_WAIT_POLICY")) return;
    if (setenv("OMP_WAIT_POLICY", "passive", true) != 0) return;
    setenv("GOMP_SPINCOUNT", "3000", false);  // gcc's OpenMP counts turns of a loop
    setenv("KMP_BLOCKTIME", "1", false);      // and clang's, milliseconds
    // With these, this thread is already pinned, and the new program would inherit that one core.
    if (is_set("OMP_PROC_BIND") || is_set("OMP_PLACES") || is_set("GOMP_CPU_AFFINITY")) return;
    const char *preloaded = getenv("LD_PRELOAD");
    if (preloaded && strstr(preloaded, "vgpreload")) return;  // Valgrind would not follow
    execv(program_path(), argv);
}

static bool is_chosen(int asked) {
    return asked > 0 || is_set("OMP_NUM_THREADS");
}

static void lower_default(int asked, double most) {
    if (is_chosen(asked)) return;
    if (most < omp_get_max_threads()) omp_set_num_threads(MAX(1, (int)most));
}

// OpenMP's own default follows the affinity mask, but knows nothing of quotas.
void threads_set_count(int asked, double cores) {
    if (asked > 0) omp_set_num_threads(asked);
    lower_default(asked, round(cores));
}

// Threads sleep and wake about 25 times in a layer's forward pass, at some 10 microseconds a time. So each
// needs work that takes a few times as long: 40 MFLOP is about 0.7 ms.
void threads_fit_work(int asked, double layer_flops) {
    lower_default(asked, layer_flops / 40e6);
}

// One core reads a megabyte in 30 to 100 microseconds. That repays a layer's dozen meetings if the threads
// spin, and threads that sleep need several times as much.
void threads_fit_bytes(int asked, double layer_bytes) {
    lower_default(asked, layer_bytes / (is_set("GOMP_SPINCOUNT") ? 1e6 : 6e6));
}

// ----------------------------------------------------------------------------------------------------------
// Making way for other programs

#define LOOK_SECONDS 0.1
#define LONGEST_WAIT 32  // looks, before trying all the threads again

typedef struct {
    double wall, cpu;  // seconds
    long preempted;    // the times that a thread had lost its core by then
} Usage;

static int most_threads;  // or 0, if the user chose them
static Usage last_look;
// The wait doubles while the crowd stays, so a passing one costs little.
static int wait_looks = 1, looks_left;

static Usage usage_now(void) {
    struct rusage usage = {0};
    getrusage(RUSAGE_SELF, &usage);
    return (Usage){seconds_now(), (double)clock() / CLOCKS_PER_SEC, usage.ru_nivcsw};
}

void threads_start_pace(int asked) {
    most_threads = is_chosen(asked) ? 0 : omp_get_max_threads();
    last_look = usage_now();
}

// Threads that wait for each other also leave cores idle, but those are not preempted. One that shares a core
// is, every few milliseconds.
int threads_that_fit(int threads, double cores, double preemptions) {
    bool crowded = cores < 0.8 * threads && preemptions > 75;
    return crowded ? MAX(1, (int)cores) : threads;
}

// A thread that has lost its core holds up all the others at their next meeting, so fewer are faster.
void threads_keep_pace(void) {
    if (most_threads <= 1 || seconds_now() - last_look.wall < LOOK_SECONDS) return;
    Usage before = last_look, now = last_look = usage_now();
    double seconds = now.wall - before.wall, cpu = now.cpu - before.cpu;
    int threads = omp_get_max_threads();
    int fit = threads_that_fit(threads, cpu / seconds, (double)(now.preempted - before.preempted) / cpu);
    if (fit < threads) looks_left = wait_looks = MIN(2 * wait_looks, LONGEST_WAIT);
    if (fit == most_threads) wait_looks = 1;
    omp_set_num_threads(looks_left > 0 ? fit : most_threads);
    looks_left = MAX(0, looks_left - 1);
}
