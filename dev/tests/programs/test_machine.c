// Sharing a machine: its limits on cores and memory, how threads wait, and closed standard streams.

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "dev/tests/support/fixtures.h"
#include "dev/tests/support/suites.h"
#include "moe/base/machine.h"
#include "moe/base/threads.h"

// It has enough work for several threads.
#define TRAIN_WIDE "train_moe --data text.txt --layers 1 --batch 4 --steps 1 --eval-batches 1 --length 0"

// The test's folder stands for /, with `groups` as the process's list of control groups.
static void join_groups(const char *groups) {
    succeeds("rm -rf sys; mkdir -p proc/self");
    write_file("proc/self/cgroup", groups, strlen(groups));
}

static void set_group_file(const char *group, const char *name, const char *text) {
    succeeds("mkdir -p 'sys/fs/cgroup/%s' && echo '%s' >'sys/fs/cgroup/%s/%s'", group, text, group, name);
}

// The quotas are under one core, so that they bind on any machine.
static void the_tightest_group_on_the_path_sets_the_limit(void) {
    Limit cores = core_limit("."), memory = memory_limit(".");
    CHECK(cores.amount >= 1 && memory.amount > 1e8);

    join_groups("0::/job/a step\n");
    set_group_file("job/a step", "cpu.max", "max 100000");
    set_group_file("job/a step", "memory.max", "max");
    set_group_file("other", "cpu.max", "1000 100000");
    CHECK(core_limit(".").amount == cores.amount && memory_limit(".").amount == memory.amount);
    set_group_file("job", "cpu.max", "25000 50000");
    set_group_file("job", "memory.max", "3000000");
    CHECK(core_limit(".").amount == 0.5 && memory_limit(".").amount == 3e6);
    set_group_file("job/a step", "cpu.max", "75000 100000");
    set_group_file("job/a step", "memory.max", "2000000");
    char *lines = NULL;
    FILE *out = open_string(&lines, NULL);
    print_limits(out, ".");
    close_string(out);
    CHECK(strcmp(until_test_ends(lines),
                 "limit   cores: 0.5, set by the container's or job's CPU quota\n"
                 "limit   memory: 2 MB, set by the container's or job's memory limit\n") == 0);

    join_groups("5:cpuset:/other\n4:memory:/job/step\n3:cpuacct,cpu:/job\n1:name=systemd:/\n0::/\n");
    set_group_file("cpu/job", "cpu.cfs_period_us", "100000");
    set_group_file("cpu/job", "cpu.cfs_quota_us", "-1");
    set_group_file("memory/job/step", "memory.limit_in_bytes", "9223372036854771712");
    CHECK(core_limit(".").amount == cores.amount && memory_limit(".").amount == memory.amount);
    set_group_file("cpu/job", "cpu.cfs_quota_us", "25000");
    set_group_file("memory/job", "memory.limit_in_bytes", "5000000");
    CHECK(core_limit(".").amount == 0.25 && memory_limit(".").amount == 5e6);

    join_groups("4:memory:/docker/0123abcd\n");  // the host's path, which the container cannot see
    set_group_file("memory", "memory.limit_in_bytes", "7000000");
    CHECK(memory_limit(".").amount == 7e6);
}

#ifdef __linux__
static void the_affinity_mask_limits_the_threads(void) {
    cpu_set_t all, one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (!CHECK(sched_getaffinity(0, sizeof all, &all) == 0 && sched_setaffinity(0, sizeof one, &one) == 0))
        return;
    CHECK(core_limit(".").amount == 1);
    const char *err = succeeds("unset OMP_NUM_THREADS; " TRAIN_WIDE).err;
    CHECK(contains(err, "threads: 1,"));
    CHECK(CPU_COUNT(&all) == 1 || contains(err, "\nlimit   cores: 1, set by the affinity mask\n"));
    CHECK(sched_setaffinity(0, sizeof all, &all) == 0);
}
#endif

#if HAS_OPENMP

static int threads_on_eight_cores(int asked, double quota) {
    omp_set_num_threads(8);
    threads_set_count(asked, quota);
    return omp_get_max_threads();
}

static void threads_follow_the_quota_unless_the_user_chooses(void) {
    unsetenv("OMP_NUM_THREADS");
    CHECK(threads_on_eight_cores(0, 0.2) == 1);
    CHECK(threads_on_eight_cores(0, 1.2) == 1);
    CHECK(threads_on_eight_cores(0, 2.5) == 3);
    CHECK(threads_on_eight_cores(0, 64) == 8);
    CHECK(threads_on_eight_cores(5, 1) == 5);
    const char *command = "OMP_NUM_THREADS=37 " TRAIN_MICRO " --steps 1 --eval-batches 1 --length 0";
    CHECK(contains(succeeds("%s", command).err, "threads: 37,"));
    CHECK(contains(succeeds("%s --threads 3", command).err, "threads: 3,"));
}

static void small_work_gets_few_threads(void) {
    unsetenv("OMP_NUM_THREADS");
    static const double cases[][3] = {{0, 1e3, 1}, {0, 72e6, 1}, {0, 130e6, 3}, {0, 1e15, 8}, {8, 1e3, 8}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        omp_set_num_threads(8);
        threads_fit_work((int)cases[i][0], cases[i][1]);
        CHECK(omp_get_max_threads() == cases[i][2]);
    }
}

// OpenMP prints its settings. How long a thread spins is GOMP_SPINCOUNT in gcc's, and KMP_BLOCKTIME in
// clang's.
static bool threads_sleep(const char *prefix) {
    const char *err = succeeds("unset OMP_WAIT_POLICY GOMP_SPINCOUNT; OMP_DISPLAY_ENV=verbose %s " TRAIN_MICRO
                               " --steps 1 --threads 2",
                               prefix)
                          .err;
    return contains(err, "GOMP_SPINCOUNT = '3000'") || contains(err, "KMP_BLOCKTIME='1");
}

static void waiting_threads_sleep_unless_the_user_chooses(void) {
    CHECK(threads_sleep(""));
    CHECK(threads_sleep("RANK=0 WORLD_SIZE=1 nohup"));
    CHECK(!threads_sleep("OMP_WAIT_POLICY=active"));
}

#endif

// macOS has no such limit, and ASan reserves terabytes of addresses.
#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__)
static void a_refusal_names_the_memory_limit(void) {
    refuses(1, "ulimit -v allows 1.02 GB|--batch",
            "ulimit -v 1000000; " TRAIN_MICRO " --dim 1024 --experts 8 --expert-dim 2048 --out run");
    CHECK(!exists("run"));
    CHECK(contains(succeeds("ulimit -v 1000000; " TRAIN_MICRO " --steps 1 --out run").err,
                   "\nlimit   memory: 1.02 GB, set by ulimit -v\n"));
}
#endif

static void closed_streams_leave_the_files_clean(void) {
    static const char *const closings[] = {"2>&-", "<&- 2>&-", ">&-", "<&- >&- 2>&-"};
    for (size_t i = 0; i < COUNT_OF(closings); i++) {
        Outcome got = shell(MAY_LEAK "rm -rf run; " TRAIN_MICRO " --steps 3 --out run %s", closings[i]);
        CHECK(got.status == (i >= 2));  // results that went nowhere are an error
        const char *log = read_file("run" LOG, NULL);
        CHECK(*log == '{' && occurrences(log, "\n{") == 3 && occurrences(log, "\n") == 4);
        CHECK(strcmp(read_metadata("run" SAVED, "step"), "3") == 0);
    }
}

void machine_tests(void) {
    RUN_IN_FOLDER(the_tightest_group_on_the_path_sets_the_limit);
#ifdef __linux__
    RUN_IN_FOLDER(the_affinity_mask_limits_the_threads);
#endif
#if HAS_OPENMP
    RUN_IN_FOLDER(threads_follow_the_quota_unless_the_user_chooses);
    RUN_IN_FOLDER(small_work_gets_few_threads);
    RUN_IN_FOLDER(waiting_threads_sleep_unless_the_user_chooses);
#endif
#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__)
    RUN_IN_FOLDER(a_refusal_names_the_memory_limit);
#endif
    RUN_IN_FOLDER(closed_streams_leave_the_files_clean);
}
