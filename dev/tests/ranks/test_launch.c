// Starting and ending several ranks: launchers, the rendezvous, signals, and ranks that fail.

#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "dev/tests/support/suites.h"
#include "dev/tests/support/world.h"

#define ONE_STEP RANK_TRAINER "--steps 1 --eval-batches 1 "
#define ENDLESS RANK_TRAINER "--steps 1000000 --eval-every 0 --out run "
#define TEXT(...) ((const char *)until_test_ends(format(__VA_ARGS__)))

// What a user sets by hand, who says nothing of which ranks share a machine.
static const char *by_hand(int port, const char *command) {
    return TEXT("LOCAL_WORLD_SIZE= MASTER_ADDR=127.0.0.1 MASTER_PORT=%d %s", port, command);
}

static void the_cpu_trainer_refuses_several_ranks(void) {
    static const char *const several[] = {
        "RANK=0 WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
        "MPI_LOCALRANKID=0 PMI_SIZE=2", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=1"};
    static const char *const one[] = {"RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=8 WORLD_SIZE=8"};
    for (size_t i = 0; i < COUNT_OF(several); i++) {
        refuses(2, "one of 2|train_moe_cuda", "%s " TRAIN_MICRO " --out run", several[i]);
    }
    CHECK(!exists("run"));
    for (size_t i = 0; i < COUNT_OF(one); i++) succeeds("%s " TRAIN_MICRO " --steps 1", one[i]);
    const char *in_a_shell = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1";
    CHECK(on_terminal("%s " TRAIN_MICRO " --steps 1", in_a_shell).status == 0);
    refuses(1, "WORLD_SIZE|'two'", "RANK=0 WORLD_SIZE=two " TRAIN_MICRO);
    refuses(2, "--expert-parallel 2|ranks, 1", TRAIN_MICRO " --expert-parallel 2");
}

static void a_launch_that_cannot_work_is_refused(void) {
    refuses(1, "RANK|from 0 to 1", "RANK=2 WORLD_SIZE=2 LOCAL_RANK=0 " ONE_STEP);
    refuses(1, "LOCAL_RANK", "RANK=0 WORLD_SIZE=2 " ONE_STEP);
    refuses(1, "MASTER_ADDR", "RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 " ONE_STEP);
    World world = world_start(3, ONE_STEP "--expert-parallel 3");
    world_finish(&world);
    check_failed(&world, 0, 2, "--expert-parallel 3|--experts 4");
}

static void ranks_that_differ_are_refused(void) {
    static const char *const cases[][2] = {{"--lr 0.02", "same --lr"},
                                           {"--expert-parallel 2", "same --expert-parallel"},
                                           {"--data other.txt", "same --data"},
                                           {"--kernels hopper", "same --kernels"},
                                           {"--precision bf16", "same --precision"}};
    succeeds("tr a b < text.txt > other.txt");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        World world = {.count = 2};
        world_start_rank(&world, 0, ONE_STEP "--out run");
        world_start_rank(&world, 1, TEXT(ONE_STEP "--out run %s", cases[i][0]));
        world_finish(&world);
        for (int rank = 0; rank < 2; rank++) check_failed(&world, rank, 2, cases[i][1]);
    }
    CHECK(!exists("run"));
}

// Each rank finds its own file at the one path, as it would on a machine of its own.
static void ranks_with_different_checkpoints_are_refused(void) {
    succeeds("mkdir 0 1; " TRAIN_MICRO " --layers 1 --steps 1 --out 0/model; cp -r 0/model 1");
    set_tensor("1/model" SAVED, "param.layers.0.down", 300, 1, 0.5);
    static const char *const commands[] = {"eval --checkpoint model", "--init model --out run"};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        World world = {.count = 2};
        for (int rank = 0; rank < 2; rank++) {
            world_start_rank(&world, rank,
                             TEXT("env -C %d train_moe_emu %s --data ../text.txt", rank, commands[i]));
        }
        world_finish(&world);
        for (int rank = 0; rank < 2; rank++) check_failed(&world, rank, 2, "same checkpoint");
    }
}

// The first launch has one machine, and the second claims two, whose first is 127.0.0.1.
static void sruns_variables_suffice(void) {
    for (int machines = 1; machines <= 2; machines++) {
        World world = {.count = 2};
        const char *port = machines == 2 ? TEXT("MASTER_PORT=%d", free_port()) : "";
        for (int rank = 0; rank < 2; rank++) {
            world_start_rank(
                &world, rank,
                TEXT("RANK= SLURM_PROCID=%d SLURM_LOCALID=%d SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 "
                     "SLURM_STEP_NUM_NODES=%d SLURM_STEP_NODELIST='127.0.0.[1-3,5],127.0.0.9' %s " ONE_STEP,
                     rank, rank / machines, machines, port));
        }
        world_finish(&world);
        check_ended_well(&world);
        CHECK(contains(world.ends[0].err, "ranks   2"));
    }
}

// The two jobs cannot see each other, so each rank waits alone.
static void an_absent_rank_times_out(void) {
    World world = {.count = 2};
    world_start_rank(&world, 0, "MOE_TIMEOUT=1 " ONE_STEP);
    world_start_rank(&world, 1, "MOE_TIMEOUT=1 MOE_JOB=\"$PWD/other\" " ONE_STEP);
    world_finish(&world);
    check_failed(&world, 0, 1, "rank 1 did not come|1 s");
    check_failed(&world, 1, 1, "did not find rank 0|1 s");
}

static void a_taken_port_is_named(void) {
    int port = 0, taken = listen_on_loopback(&port);
    World world = {.count = 2};
    world_start_rank(&world, 0, by_hand(port, ONE_STEP));
    world_finish(&world);
    check_failed(&world, 0, 1, TEXT("127.0.0.1:%d|MASTER_PORT", port));

    // Under torchrun that is its own store, and the ranks take the next port.
    world_succeeds(2, "TORCHELASTIC_USE_AGENT_STORE=True %s", by_hand(port, ONE_STEP));
    close(taken);
}

// Waits for our rank 0 to listen.
static int call_port(int port) {
    struct sockaddr_in address = loopback(port);
    for (double deadline = seconds_now() + 60; seconds_now() < deadline; usleep(2000)) {
        int fd = open_socket();
        if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
        close(fd);
    }
    return -1;
}

static void strangers_and_leftovers_are_not_joined(void) {
    int port = free_port();
    World world = {.count = 2}, leftover = {.count = 2};
    world_start_rank(&world, 0, by_hand(port, ONE_STEP "--out run"));
    int noisy = call_port(port), silent = call_port(port);
    CHECK(silent >= 0 && write(noisy, read_file("text.txt", NULL), 1000) == 1000);
    const char *sockets = read_file("/proc/net/tcp", NULL);
    CHECK(contains(sockets, TEXT(" 0100007F:%04X 00000000:0000 0A", port)));  // it listens on loopback alone

    world_start_rank(&leftover, 1, by_hand(port, "MOE_JOB=earlier MOE_TIMEOUT=1 " ONE_STEP "--out run"));
    world_finish(&leftover);
    check_failed(&leftover, 1, 1, "another job");
    world_start_rank(&world, 1, by_hand(port, ONE_STEP "--out run"));
    world_finish(&world);
    check_ended_well(&world);
    close(noisy);
    close(silent);
}

// Either twin may come first. Rank 2 is held back until the other has been refused.
static void a_rank_that_comes_twice_is_refused(void) {
    World world = {.count = 3}, twin = {.count = 3};
    for (int rank = 0; rank < 2; rank++) world_start_rank(&world, rank, ONE_STEP);
    world_start_rank(&twin, 1, ONE_STEP);
    CHECK(job_await_file(world.ids[0], "err.1", 1));
    world_start_rank(&world, 2, ONE_STEP);
    world_finish(&world);
    world_finish(&twin);
    succeeded(world.ends[0]);
    check_failed(world.ends[1].status ? &world : &twin, 1, 1, "already has a rank 1");
}

// A call to an unused port of one's own machine may be given that very port, and TCP then joins it to itself.
static void a_ranks_own_echo_is_no_welcome(void) {
    int port = 0, mirror = listen_on_loopback(&port);
    setsockopt(mirror, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));  // rank 0 takes the port after it
    World world = {.count = 2};
    world_start_rank(&world, 1, by_hand(port, ONE_STEP));
    int caller = accept(mirror, NULL, NULL);
    close(mirror);
    char greeting[100];
    ssize_t size = read(caller, greeting, sizeof greeting);
    CHECK(size > 0 && write(caller, greeting, size) == size);
    close(caller);
    world_start_rank(&world, 0, by_hand(port, "MOE_TIMEOUT=20 " ONE_STEP));
    world_finish(&world);
    check_ended_well(&world);
}

static World start_endless(int count, const char *command) {
    succeeds("rm -rf run");
    World world = world_start(count, command);
    CHECK(job_await_file(world.ids[0], "run" LOG, 600));
    return world;
}

static int saved_step(void) {
    return (int)strtol(read_metadata("run" SAVED, "step"), NULL, 10);
}

static void check_stopped_and_saved(const char *output) {
    CHECK(saved_step() > 0 && number_after(output, "saved at step") == saved_step());
    CHECK(occurrences(output, "saved at step") == 1);
    CHECK(occurrences(read_file("run" LOG, NULL), "\"loss\"") == saved_step());
}

static void a_signal_to_any_ranks_saves_them_all(void) {
    for (int first = 0; first <= 3; first += 3) {
        World world = start_endless(4, ENDLESS "--expert-parallel 2");
        for (int rank = first; rank < 4; rank++) kill(world.ids[rank], first ? SIGTERM : SIGINT);
        world_finish(&world);
        check_ended_well(&world);
        check_stopped_and_saved(world.ends[0].out);
    }
    succeeds("train_moe --resume run --steps %d --length 0", saved_step() + 1);
}

static void a_killed_rank_ends_the_others(void) {
    for (int victim = 0; victim <= 2; victim += 2) {
        World world = start_endless(4, ENDLESS "--expert-parallel 2 --save-every 1");
        kill(world.ids[victim], SIGKILL);
        world_finish(&world);
        check_failed(&world, victim ? 0 : 2, 1, TEXT("rank %d has ended", victim));
        check_failed(&world, 1, 1, "has ended");
        check_failed(&world, 3, 1, "has ended");
        succeeds("train_moe --resume run --steps %d --length 0", saved_step() + 1);
    }
}

static void a_failed_network_ends_every_rank(void) {
    World world = {.count = 2};
    world_start_rank(&world, 0, ENDLESS);
    world_start_rank(&world, 1, "EMU_NCCL_BROKEN=1 " ENDLESS);
    world_finish(&world);
    check_failed(&world, 1, 1, "the network has failed");
    check_failed(&world, 0, 1, "rank 1");
}

static void a_stopped_rank_ends_the_others(void) {
    World world = start_endless(2, "MOE_TIMEOUT=2 " ENDLESS);
    pid_t stopped = world.ids[1];
    kill(stopped, SIGSTOP);
    world.ids[1] = 0;
    world_finish(&world);
    check_failed(&world, 0, 1, "rank 1 has been silent");
    kill(stopped, SIGCONT);
    CHECK(job_finish(stopped).status == 1);
}

// Rank 0 blocks on its first line of progress, in a full pipe that nobody reads for twice the time-out.
static void a_slow_rank_is_waited_for(void) {
    World world = {.count = 2};
    const char *script = "{ head -c 65536 /dev/zero; \"$@\" 2>&1; } | { sleep 2.5; tr -d '\\0'; }";
    write_file("slow.sh", script, strlen(script));
    world_start_rank(&world, 0, "MOE_TIMEOUT=1 sh slow.sh " ONE_STEP "--out run");
    world_start_rank(&world, 1, "MOE_TIMEOUT=1 " ONE_STEP "--out run");
    world_finish(&world);
    check_ended_well(&world);
    CHECK(contains(world.ends[0].out, "validation loss") && saved_step() == 1);
}

static void one_ranks_error_ends_the_others(void) {
    World world = {.count = 2};
    world_start_rank(&world, 0, ONE_STEP "--out run");
    world_start_rank(&world, 1, "EMU_MEMORY=1 " ONE_STEP "--out run");
    world_finish(&world);
    check_failed(&world, 0, 1, "rank 1 has ended");
    check_failed(&world, 1, 1, "rank 1: |GPU memory");

    world = world_start(2, RANK_TRAINER "--lr 1e30 --steps 9 --expert-parallel 2 --out run");
    world_finish(&world);
    check_failed(&world, 0, 1, "not finite|last good checkpoint");
    check_failed(&world, 1, 1, "rank 0 has ended");
    CHECK(saved_step() == 0);
}

// ----------------------------------------------------------------------------------------------------------
// make check-launchers

// Two mpiruns that start together race to make and remove one folder in TMPDIR, so each has its own.
#define MPIRUN                                             \
    "env TMPDIR=\"$(mktemp -d \"$PWD/mpi.XXX\")\" mpirun " \
    "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo "
#define TORCHRUN "torchrun --no-python --master-addr 127.0.0.1 --master-port %d "
#define TWO_STEPS RANK_TRAINER "--steps 2 "

static void mpirun_needs_no_set_up(void) {
    succeeds(TWO_STEPS "--grad-accum 4 --out one");
    pid_t other = job_start(MPIRUN "-n 4 " TWO_STEPS "--out other");
    succeeds(MPIRUN "-n 4 " TWO_STEPS "--expert-parallel 2 --out many");
    succeeded(job_finish(other));
    check_same_run("many", "one");
    check_same_run("other", "one");
    CHECK(contains(shell(MPIRUN "-n 2 " TRAIN_MICRO).err, "runs as one process"));
}

static void torchrun_may_span_machines(void) {
    succeeds(TWO_STEPS "--grad-accum 4 --out one");
    const char *node = TEXT(TORCHRUN "--nnodes 2 --nproc-per-node 2 --node-rank", free_port());
    pid_t first = job_start("%s 0 " TWO_STEPS "--expert-parallel 4 --out many", node);
    succeeds("%s 1 " TWO_STEPS "--expert-parallel 4 --out many", node);
    succeeded(job_finish(first));
    check_same_run("many", "one");
}

static void a_signal_to_the_launcher_saves(void) {
    const char *const launchers[] = {MPIRUN "-n 2", TEXT(TORCHRUN "--nproc-per-node 2", free_port())};
    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
        succeeds("rm -rf run");
        pid_t job = job_start("%s " ENDLESS "--expert-parallel 2", launchers[i]);
        CHECK(job_await_file(job, "run" LOG, 600));
        kill(job, SIGTERM);
        job_finish(job);
        CHECK(saved_step() > 0 && occurrences(read_file("run" LOG, NULL), "\"loss\"") == saved_step());
    }
}

#define RUN_WITH_LAUNCHERS(test) RUN_IN_FOLDER_AS("launchers", test)

void launch_tests(void) {
    RUN_IN_FOLDER(the_cpu_trainer_refuses_several_ranks);
    if (!HAS_RANKS) {
        const char *ci = getenv("CI");
        puts("skipped the tests of several ranks, which need the CUDA toolkit and nccl.h");
        if (ci && strcmp(ci, "true") == 0) RUN_AS("ci_has_nccl", "ranks", CHECK(!"CI may not skip them"));
        return;
    }
    RUN_ON_RANKS(a_launch_that_cannot_work_is_refused);
    RUN_ON_RANKS(ranks_that_differ_are_refused);
    RUN_ON_RANKS(ranks_with_different_checkpoints_are_refused);
    RUN_ON_RANKS(sruns_variables_suffice);
    RUN_ON_RANKS(an_absent_rank_times_out);
    RUN_ON_RANKS(a_taken_port_is_named);
    RUN_ON_RANKS(strangers_and_leftovers_are_not_joined);
    RUN_ON_RANKS(a_rank_that_comes_twice_is_refused);
    RUN_ON_RANKS(a_ranks_own_echo_is_no_welcome);
    RUN_ON_RANKS(a_signal_to_any_ranks_saves_them_all);
    RUN_ON_RANKS(a_killed_rank_ends_the_others);
    RUN_ON_RANKS(a_stopped_rank_ends_the_others);
    RUN_ON_RANKS(a_failed_network_ends_every_rank);
    RUN_ON_RANKS(a_slow_rank_is_waited_for);
    RUN_ON_RANKS(one_ranks_error_ends_the_others);
    if (!getenv("TEST_LAUNCHERS")) return;
    RUN_WITH_LAUNCHERS(mpirun_needs_no_set_up);
    RUN_WITH_LAUNCHERS(torchrun_may_span_machines);
    RUN_WITH_LAUNCHERS(a_signal_to_the_launcher_saves);
}
