#include "moe/base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

// ----------------------------------------------------------------------------------------------------------
// Control groups, with which Docker, Kubernetes, Slurm and systemd set limits. A group is a folder under
// /sys/fs/cgroup. Version 2 has one tree of them, and version 1 has a tree for each controller.

// The index-th number in a file. NaN if there is none, or if it is "max" or -1, which mean no limit.
static double read_number(const char *folder, const char *name, int index) {
    char *path = format("%s/%s", folder, name), line[64] = "", *next = line;
    FILE *file = fopen(path, "r");
    free(path);
    if (!file) return NAN;
    double number = 0;
    if (fgets(line, sizeof line, file)) {
        for (int i = 0; i <= index; i++) number = strtod(next, &next);
    }
    fclose(file);
    return number > 0 ? number : NAN;
}

// These try both versions' files. fmin ignores a NaN.
static double cores_of_group(const char *folder) {
    return fmin(read_number(folder, "cpu.max", 0) / read_number(folder, "cpu.max", 1),
                read_number(folder, "cpu.cfs_quota_us", 0) / read_number(folder, "cpu.cfs_period_us", 0));
}

static double memory_of_group(const char *folder) {
    return fmin(read_number(folder, "memory.max", 0), read_number(folder, "memory.limit_in_bytes", 0));
}

// A group is bound by every group above it too. In a container, the path may be the host's and lead nowhere,
// but the top of the tree is then the container's own group.
static double least_on_path(const char *tree, char *path, double (*limit_of)(const char *folder)) {
    double least = NAN;
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        *end = 0;
        char *folder = format("%s%s", tree, path);
        least = fmin(least, limit_of(folder));
        free(folder);
    }
    return least;
}

// A process's groups are listed as "0::/job/step" in version 2, and "3:cpu,cpuacct:/job/step" in version 1.
static double group_limit(const char *root, const char *controller, double (*limit_of)(const char *folder)) {
    char *list = format("%s/proc/self/cgroup", root), line[4096];
    FILE *file = fopen(list, "r");
    free(list);
    if (!file) return NAN;
    double least = NAN;
    while (fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        for (char *name; path && (name = strsep(&controllers, ","));) {
            if (*name && strcmp(name, controller) != 0) continue;
            char *tree = format("%s/sys/fs/cgroup/%s", root, name);
            least = fmin(least, least_on_path(tree, path, limit_of));
            free(tree);
        }
    }
    fclose(file);
    return least;
}

// ----------------------------------------------------------------------------------------------------------
// The tightest limit

static void tighten(Limit *limit, double amount, const char *set_by) {
    if (amount < limit->amount) *limit = (Limit){amount, set_by};
}

Limit core_limit(const char *root) {
    Limit limit = {(double)sysconf(_SC_NPROCESSORS_ONLN), NULL};
#ifdef __linux__
    cpu_set_t mask;
    if (sched_getaffinity(0, sizeof mask, &mask) == 0) tighten(&limit, CPU_COUNT(&mask), "the affinity mask");
#endif
    tighten(&limit, group_limit(root, "cpu", cores_of_group), "the container's or job's CPU quota");
    return limit;
}

Limit memory_limit(const char *root) {
    Limit limit = {(double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE), NULL};
    struct rlimit shell;
    if (getrlimit(RLIMIT_AS, &shell) == 0) tighten(&limit, (double)shell.rlim_cur, "ulimit -v");
    if (getrlimit(RLIMIT_DATA, &shell) == 0) tighten(&limit, (double)shell.rlim_cur, "ulimit -d");
    tighten(&limit, group_limit(root, "memory", memory_of_group), "the container's or job's memory limit");
    return limit;
}

void print_limits(FILE *out, const char *root) {
    Limit cores = core_limit(root), memory = memory_limit(root);
    if (cores.set_by) fprintf(out, "limit   cores: %.3g, set by %s\n", cores.amount, cores.set_by);
    if (memory.set_by) {
        fprintf(out, "limit   memory: %s, set by %s\n", human_bytes((size_t)memory.amount).text,
                memory.set_by);
    }
}
