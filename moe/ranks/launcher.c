#include "moe/ranks/launcher.h"

#include <unistd.h>

#include "moe/base/random.h"

enum { DEFAULT_TIMEOUT = 120, FIRST_PORT = 20000, PORTS = 9000 };

// The names of a launcher's variables.
typedef struct {
    const char *marker;  // it is in use if both this and `count` are set
    const char *rank, *count, *local_rank;
    const char *local_count, *machines;  // it sets one of these
    const char *job[2];
} Launcher;

// srun can start the others, so it comes last. Its SLURM_NTASKS is no use: a batch script has that too.
// clang-format off
static const Launcher launchers[] = {
    {"RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", NULL,
     {"TORCHELASTIC_RUN_ID"}},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", NULL, {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"}},
    {"MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", NULL, {"SLURM_JOB_ID"}},
    {"SLURM_PROCID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", NULL, "SLURM_STEP_NUM_NODES",
     {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};
// clang-format on

static const Launcher *const srun = &launchers[COUNT_OF(launchers) - 1];

// Empty if the variable is not set.
static const char *text_of(const char *name) {
    const char *text = name ? getenv(name) : NULL;
    return text ? text : "";
}

static int number_of(const char *name, int least, int most) {
    const char *text = text_of(name);
    long number = strtol(text, NULL, 10);
    if (!*text || text[strspn(text, "0123456789")] || number < least || number > most) {
        fail("the environment's %s must be a whole number from %d to %d, not '%s'", name, least, most, text);
    }
    return (int)number;
}

static int number_or(int otherwise, const char *name, int least, int most) {
    return *text_of(name) ? number_of(name, least, most) : otherwise;
}

static const Launcher *find_launcher(void) {
    for (const Launcher *l = launchers; l <= srun; l++) {
        // `srun --pty` starts a shell, and what is typed there runs once. The tasks of an srun that is typed
        // there inherit the variable, but not the terminal.
        if (l == srun && *text_of("SLURM_PTY_PORT") && (isatty(STDIN_FILENO) || isatty(STDERR_FILENO))) break;
        if (*text_of(l->marker) && *text_of(l->count)) return l;
    }
    return NULL;
}

int launcher_count(void) {
    const Launcher *l = find_launcher();
    return l ? number_of(l->count, 1, MAX_RANKS) : 1;
}

// Slurm writes "gpu[07-09,12],other" for a list that begins with gpu07.
static void first_host(char *host, size_t size, const char *list) {
    size_t length = 0;
    for (bool in_range = false; *list && (in_range || *list != ',') && length + 1 < size; list++) {
        if (in_range && (*list == '-' || *list == ',')) list += strcspn(list, "]");
        if (!*list) break;
        if (*list == '[' || *list == ']') {
            in_range = *list == '[';
        } else {
            host[length++] = *list;
        }
    }
    host[length] = 0;
}

static void find_host(Launch *launch, const Launcher *l) {
    snprintf(launch->host, sizeof launch->host, "%s", text_of("MASTER_ADDR"));
    if (!*launch->host && l == srun) {
        first_host(launch->host, sizeof launch->host, text_of("SLURM_STEP_NODELIST"));
    }
    if (!*launch->host) {
        fail("set MASTER_ADDR to the name of rank 0's machine, in every rank (mpirun -x MASTER_ADDR=NAME)");
    }
    int store = strcmp(text_of("TORCHELASTIC_USE_AGENT_STORE"), "True") == 0;  // torchrun has the port itself
    launch->port =
        number_or(FIRST_PORT + (int)(launch->job % PORTS), "MASTER_PORT", 1, 65535 - store) + store;
}

Launch launcher_read(void) {
    const Launcher *l = find_launcher();
    Launch launch = {.count = launcher_count()};
    if (!l || launch.count == 1) return launch;
    launch.rank = number_of(l->rank, 0, launch.count - 1);
    launch.local_rank = number_of(l->local_rank, 0, MAX_RANKS - 1);
    launch.timeout = number_or(DEFAULT_TIMEOUT, "MOE_TIMEOUT", 1, 86400);
    const char *const names[] = {l->job[0], l->job[1], "MASTER_PORT", "MOE_JOB"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        launch.job = hash_bytes(launch.job, text_of(names[i]), strlen(text_of(names[i])) + 1);
    }
    bool one_machine = number_or(0, l->local_count, 1, MAX_RANKS) == launch.count ||
                       number_or(0, l->machines, 1, MAX_RANKS) == 1;
    if (!one_machine) find_host(&launch, l);
    return launch;
}
