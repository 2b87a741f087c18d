#include "moe/ranks/rendezvous.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "moe/base/constants.h"

#define GREETING_SECONDS 1.0  // that a caller gets to say who it is; a rank that was slower calls again
#define RETRY_MICROSECONDS 20000

enum { REFUSED = -1 };

// What a caller says first. Rank 0 answers with its own, in which `rank` is REFUSED if the caller's is taken.
typedef struct {
    char program[24];
    uint64_t job;
    int32_t rank, count;
} Greeting;

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_in internet;
        struct sockaddr_un local;
    };
    socklen_t size;
    char name[300];  // for messages
} Address;

bool socket_send(int fd, const void *bytes, size_t size) {
    return send(fd, bytes, size, MSG_NOSIGNAL) == (ssize_t)size;
}

bool socket_receive(int fd, void *bytes, size_t size) {
    ssize_t got = 0;
    do {
        got = recv(fd, bytes, size, MSG_WAITALL);
    } while (got < 0 && errno == EINTR);
    return got == (ssize_t)size;
}

static void set_patience(int fd, double seconds) {
    long microseconds = (long)(1e6 * MAX(seconds, 0.01));
    struct timeval limit = {microseconds / 1000000, microseconds % 1000000};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

// One machine needs no port: the socket is named after the job. A name that starts with a NUL is no file, so
// nothing is left of it when its process ends.
static Address local_address(const Launch *launch) {
    Address a = {.local.sun_family = AF_UNIX, .size = sizeof a.local, .name = "this job's local socket"};
    snprintf(a.local.sun_path + 1, sizeof a.local.sun_path - 1, "train_moe.%u.%016" PRIx64, getuid(),
             launch->job);
    return a;
}

static Address find_address(const Launch *launch) {
    if (!*launch->host) return local_address(launch);
    struct addrinfo *found = NULL, wanted = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    int error = getaddrinfo(launch->host, NULL, &wanted, &found);
    if (error) fail("cannot find rank 0's machine, %s: %s", launch->host, gai_strerror(error));
    Address a = {.size = sizeof a.internet};
    memcpy(&a.internet, found->ai_addr, sizeof a.internet);
    freeaddrinfo(found);
    a.internet.sin_port = htons(launch->port);
    snprintf(a.name, sizeof a.name, "%s:%d", launch->host, launch->port);
    // A machine may know its own name by another address than the rest do.
    bool loopback = strcmp(launch->host, "localhost") == 0 || strncmp(launch->host, "127.", 4) == 0;
    if (launch->rank == 0 && !loopback) a.internet.sin_addr.s_addr = htonl(INADDR_ANY);
    return a;
}

static int open_socket(const Address *address) {
    int fd = socket(address->any.sa_family, SOCK_STREAM, 0), on = 1;
    if (fd < 0) fail("cannot open a socket: %s", strerror(errno));
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->any.sa_family == AF_INET) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return fd;
}

static Greeting greeting_of(const Launch *launch) {
    return (Greeting){"train_moe " MOE_VERSION, launch->job, launch->rank, launch->count};
}

static bool same_job(const Greeting *a, const Greeting *b) {
    return memcmp(a->program, b->program, sizeof a->program) == 0 && a->job == b->job && a->count == b->count;
}

// Whoever is not a rank that this job still lacks is sent away, and the wait goes on.
static bool admit(int *sockets, int caller, const Launch *launch) {
    Greeting theirs, ours = greeting_of(launch);
    set_patience(caller, GREETING_SECONDS);
    if (!socket_receive(caller, &theirs, sizeof theirs) || !same_job(&theirs, &ours)) return false;
    bool lacking = theirs.rank > 0 && theirs.rank < launch->count && sockets[theirs.rank - 1] < 0;
    if (!lacking) ours.rank = REFUSED;
    if (!socket_send(caller, &ours, sizeof ours) || !lacking) return false;
    sockets[theirs.rank - 1] = caller;
    return true;
}

static void await_callers(int *sockets, const Address *address, const Launch *launch, double deadline) {
    int listener = open_socket(address);
    if (bind(listener, &address->any, address->size) != 0 || listen(listener, MAX_RANKS) != 0) {
        fail("cannot listen on %s: %s. If another job has it, choose another MASTER_PORT", address->name,
             strerror(errno));
    }
    for (int i = 0; i < launch->count - 1; i++) sockets[i] = -1;
    for (int absent = launch->count - 1; absent > 0;) {
        double left = deadline - seconds_now();
        if (left <= 0) {
            int first = 1;
            while (sockets[first - 1] >= 0) first++;
            fail("rank %d%s did not come to %s within %d s (MOE_TIMEOUT)", first,
                 absent > 1 ? " and others" : "", address->name, launch->timeout);
        }
        if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, (int)(1e3 * left) + 1) <= 0) continue;
        int caller = accept(listener, NULL, NULL);
        if (caller < 0) continue;
        if (admit(sockets, caller, launch)) {
            absent--;
        } else {
            close(caller);
        }
    }
    close(listener);
}

// What answers may be left over from an earlier run and about to go, so its answer is not final. It may
// also be the caller's own echo: TCP joins a socket to itself if it is given the very port that it calls.
static int call_lead(const Address *address, const Launch *launch, double deadline) {
    Greeting theirs, ours = greeting_of(launch);
    const char *reason = "nothing listens there";
    for (; seconds_now() < deadline; usleep(RETRY_MICROSECONDS)) {
        int fd = open_socket(address);
        set_patience(fd, deadline - seconds_now());
        if (connect(fd, &address->any, address->size) == 0) {
            if (!socket_send(fd, &ours, sizeof ours) || !socket_receive(fd, &theirs, sizeof theirs) ||
                !same_job(&theirs, &ours)) {
                reason = "what listens there is another job, or has another version or rank count";
            } else if (theirs.rank == REFUSED) {
                fail("the job at %s already has a rank %d", address->name, launch->rank);
            } else if (theirs.rank == 0) {
                return fd;
            }
        }
        close(fd);
    }
    fail("did not find rank 0 at %s within %d s (MOE_TIMEOUT): %s", address->name, launch->timeout, reason);
}

int rendezvous(int *sockets, const Launch *launch) {
    Address address = find_address(launch);
    double deadline = seconds_now() + launch->timeout;
    if (launch->rank == 0) {
        await_callers(sockets, &address, launch, deadline);
    } else {
        sockets[0] = call_lead(&address, launch, deadline);
    }
    int count = launch->rank == 0 ? launch->count - 1 : 1;
    for (int i = 0; i < count; i++) set_patience(sockets[i], launch->timeout);
    return count;
}
