// Rank 0 has a link to each other rank. In a round, each of those sends it a message and gets one back.
//
// A watcher thread does all the reading, and sends heartbeats. So a rank that is busy for an hour is still
// heard, and one that waits inside NCCL for a dead rank is still ended.

#include "moe/ranks/ranks.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "moe/ranks/rendezvous.h"

enum { BEATS = 10 };               // in one time-out
#define GRACE_MICROSECONDS 500000  // for the main thread to report a fault that all the ranks have found

enum { HEARTBEAT = 1, ROUND };

typedef struct {
    uint64_t kind;
    double sums[MAX_SUMS];
    char bytes[MAX_BROADCAST];
} Message;

typedef struct {
    int fd;       // -1 once it is closed
    int silence;  // counted in our own beats, so that suspending a whole job does not end it
    bool arrived;
    Message message;
} Link;

Ranks ranks = {.count = 1};

static Link links[MAX_RANKS];
static int link_count, timeout;
static int arrivals;  // in this round
static bool last_round;
static const char *(*fault_finder)(void);
static pthread_t watcher;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // over all of the above
static pthread_cond_t arrival = PTHREAD_COND_INITIALIZER;
static _Atomic int own_failure;  // the exit status, once the main thread has failed

// ----------------------------------------------------------------------------------------------------------
// The watcher

static void hang_up(void) {
    for (int i = 0; i < link_count; i++) shutdown(links[i].fd, SHUT_RDWR);
}

// exit() would run CUDA's clean-up, which can wait for a kernel that waits for the lost rank.
static __attribute__((noreturn)) void abandon(const char *reason) {
    hang_up();
    pthread_mutex_unlock(&lock);
    usleep(GRACE_MICROSECONDS);
    if (own_failure) _exit(own_failure);
    dprintf(STDERR_FILENO, "error: rank %d: %s\n", ranks.rank, reason);
    _exit(1);
}

static void lose(Link *link, const char *how) {
    if (!last_round || arrivals < link_count) {
        char reason[100];
        snprintf(reason, sizeof reason, "stopping, since rank %d %s", is_lead() ? (int)(link - links) + 1 : 0,
                 how);
        abandon(reason);
    }
    close(link->fd);
    link->fd = -1;
}

static void listen_to(Link *link) {
    Message message;
    if (!socket_receive(link->fd, &message, sizeof message)) {
        lose(link, "has ended");
    } else if (message.kind == ROUND && !link->arrived) {
        link->message = message;
        link->arrived = true;
        arrivals++;
        pthread_cond_signal(&arrival);
    } else if (message.kind != HEARTBEAT) {
        lose(link, "sent a message that makes no sense");
    }
    link->silence = 0;
}

static void beat(void) {
    const char *fault = fault_finder ? fault_finder() : NULL;
    if (fault) abandon(fault);
    for (Link *link = links; link < links + link_count; link++) {
        if (link->fd < 0) continue;
        socket_send(link->fd, &(Message){.kind = HEARTBEAT}, sizeof(Message));  // a failure shows on reading
        if (++link->silence > BEATS) lose(link, "has been silent for too long (MOE_TIMEOUT)");
    }
}

static void *watch(void *unused) {
    static struct pollfd polls[MAX_RANKS];
    for (double next_beat = 0;;) {
        int open = 0;
        for (int i = 0; i < link_count; i++) {
            polls[i] = (struct pollfd){links[i].fd, POLLIN, 0};
            open += links[i].fd >= 0;
        }
        if (open == 0) return unused;
        double wait = next_beat - seconds_now();
        poll(polls, link_count, wait > 0 ? (int)(1e3 * wait) + 1 : 0);
        pthread_mutex_lock(&lock);
        for (int i = 0; i < link_count; i++) {
            if (polls[i].revents) listen_to(&links[i]);
        }
        if (seconds_now() >= next_beat) {
            beat();
            next_beat = seconds_now() + (double)timeout / BEATS;
        }
        pthread_mutex_unlock(&lock);
    }
}

void ranks_watch(const char *(*find_fault)(void)) {
    pthread_mutex_lock(&lock);
    fault_finder = find_fault;
    pthread_mutex_unlock(&lock);
}

// ----------------------------------------------------------------------------------------------------------
// Rounds

// Leaves the sums of all the ranks, taken in their order, and the lead's bytes.
static void take_round(Message *message, bool last) {
    if (link_count == 0) return;
    pthread_mutex_lock(&lock);
    message->kind = ROUND;
    last_round = last;
    if (!is_lead()) socket_send(links[0].fd, message, sizeof *message);
    while (arrivals < link_count) pthread_cond_wait(&arrival, &lock);
    if (is_lead()) {
        for (int i = 0; i < link_count; i++) {
            for (int k = 0; k < MAX_SUMS; k++) message->sums[k] += links[i].message.sums[k];
        }
        for (int i = 0; i < link_count; i++) socket_send(links[i].fd, message, sizeof *message);
    } else {
        *message = links[0].message;
    }
    if (last && !is_lead()) hang_up();
    for (int i = 0; i < link_count && !last; i++) links[i].arrived = false;
    if (!last) arrivals = 0;
    pthread_mutex_unlock(&lock);
}

void ranks_broadcast(void *bytes, size_t size) {
    Message message = {0};
    memcpy(message.bytes, bytes, size);
    take_round(&message, false);
    memcpy(bytes, message.bytes, size);
}

void ranks_sum(double *values, int count) {
    Message message = {0};
    memcpy(message.sums, values, count * sizeof(double));
    take_round(&message, false);
    memcpy(values, message.sums, count * sizeof(double));
}

bool ranks_any(bool mine) {
    double votes = mine;
    ranks_sum(&votes, 1);
    return votes > 0;
}

bool ranks_agree(uint64_t mine) {
    uint64_t leads = mine;
    ranks_broadcast(&leads, sizeof leads);
    return !ranks_any(mine != leads);
}

// ----------------------------------------------------------------------------------------------------------
// Joining and leaving

// Hanging up tells the others, and makes the watcher end this process if exit() hangs.
static void announce_failure(int status) {
    fprintf(stderr, "rank %d: ", ranks.rank);
    own_failure = status;
    hang_up();
}

void ranks_join(void) {
    Launch launch = launcher_read();
    if (launch.count == 1) return;
    ranks = (Ranks){launch.rank, launch.count, launch.local_rank};
    timeout = launch.timeout;
    on_failure = announce_failure;
    notes_are_muted = !is_lead();
    if (!is_lead() && !freopen("/dev/null", "w", stdout)) fail("cannot open /dev/null");

    int sockets[MAX_RANKS];
    link_count = rendezvous(sockets, &launch);
    for (int i = 0; i < link_count; i++) links[i].fd = sockets[i];

    sigset_t all, before;  // signals are for the main thread
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&watcher, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) fail("cannot start a thread: %s", strerror(error));
}

void ranks_leave(void) {
    if (link_count == 0) return;
    take_round(&(Message){0}, true);
    pthread_join(watcher, NULL);
    link_count = 0;
}
