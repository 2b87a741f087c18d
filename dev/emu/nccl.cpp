// NCCL between emulator processes on one machine, for the calls that moe/cuda/nccl.cuh makes.
//
// Every two ranks share a socket. A group of calls is one piece of queued work, in which a rank sends each
// peer a list of the calls that concern the two of them, and then their data. The two lists must mirror each
// other. So a mismatch in count, type, order or grouping is a fault here, where NCCL might hang or corrupt.
// A rank whose peer has died waits for ever, as NCCL's kernels can.
#ifdef WITH_NCCL

#include <errno.h>
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <random>
#include <sstream>

#include "internal.h"

using emu::fault;

struct ncclComm {
    int number;                // in the order of creation, which is the same on all ranks
    int me;                    // in this communicator
    std::vector<int> members;  // their ranks in the world
};

namespace {

enum Kind { SEND, RECEIVE, ALL_REDUCE, ALL_GATHER, BROADCAST, SPLIT, DESTROY };
const char *const NAMES[] = {"ncclSend",      "ncclRecv",      "ncclAllReduce",  "ncclAllGather",
                             "ncclBroadcast", "ncclCommSplit", "ncclCommDestroy"};

struct Call {
    Kind kind;
    ncclComm comm;
    const void *from;
    void *to;
    size_t count;
    ncclDataType_t type;
    int peer;  // or the root
};

typedef std::map<int, std::string> Mail;  // by world rank

std::vector<int> sockets;  // by world rank; -1 for this one
int world_rank, communicators_made, group_depth;
std::vector<Call> group;
cudaStream_t group_stream;

// ---------------------------------------------------------------------------------------------------------
// Sockets

sockaddr_un address_of(const ncclUniqueId &id, int rank) {
    sockaddr_un address = {AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.64s.%d", id.internal, rank);
    return address;
}

// Each rank calls those below it, and gives its rank and the world's size.
void connect_all(const ncclUniqueId &id, int count, int me) {
    world_rank = me;
    sockets.assign(count, -1);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), ours[2] = {me, count}, theirs[2];
    sockaddr_un address = address_of(id, me);
    if (bind(listener, (sockaddr *)&address, sizeof address) != 0 || listen(listener, count) != 0) {
        fault("ncclCommInitRank: rank %d cannot listen: %s", me, strerror(errno));
    }
    for (int peer = 0; peer < me; peer++) {
        address = address_of(id, peer);
        sockets[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
        while (connect(sockets[peer], (sockaddr *)&address, sizeof address) != 0) usleep(2000);
        send(sockets[peer], ours, sizeof ours, MSG_NOSIGNAL);
    }
    for (int later = me + 1; later < count; later++) {
        int fd = accept(listener, nullptr, nullptr);
        if (recv(fd, theirs, sizeof theirs, MSG_WAITALL) != sizeof theirs || theirs[1] != count) {
            fault("ncclCommInitRank: the ranks disagree on their number");
        }
        sockets[theirs[0]] = fd;
    }
    close(listener);
}

// Calls `transfer`, which is send or recv, until all of the bytes have gone through.
template <typename Transfer>
void transfer_all(Transfer transfer, int fd, void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = transfer(fd, (char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) {  // the peer has died
            for (;;) pause();
        }
        done += count;
    }
}

// Sends or receives a message, after its length.
template <typename Transfer>
void transfer_message(Transfer transfer, int fd, std::string &message) {
    size_t length = message.size();
    transfer_all(transfer, fd, &length, sizeof length);
    message.resize(length);
    transfer_all(transfer, fd, message.data(), length);
}

// Sends each rank its message, and returns each one's to this rank. Every rank takes its peers in order, and
// the lower of a pair sends first, so no circle of ranks can wait for each other.
Mail swap_mail(Mail mail) {
    for (auto &[peer, message] : mail) {
        if (peer == world_rank) continue;
        std::string reply;
        if (world_rank < peer) transfer_message(send, sockets[peer], message);
        transfer_message(recv, sockets[peer], reply);
        if (world_rank > peer) transfer_message(send, sockets[peer], message);
        message = std::move(reply);
    }
    return mail;
}

// ---------------------------------------------------------------------------------------------------------
// A group of calls

size_t bytes_of(const Call &call) {
    if (call.type != ncclInt8 && call.type != ncclFloat32 && call.type != ncclFloat64) {
        fault("the NCCL stand-in has no data type %d", call.type);
    }
    return call.count * (call.type == ncclInt8 ? 1 : call.type == ncclFloat32 ? 4 : 8);
}

std::vector<int> peers_of(const Call &call) {
    return call.kind <= RECEIVE ? std::vector<int>{call.comm.members[call.peer]} : call.comm.members;
}

// A line for each call that concerns a peer, as this side makes it or, `mirrored`, as that side should. Sends
// and receives each keep their own order, and a send need not come before or after a receive.
Mail list_calls(const std::vector<Call> &calls, bool mirrored) {
    Mail lists;
    for (Kind section : {SEND, RECEIVE, ALL_REDUCE}) {
        for (const Call &call : calls) {
            Kind kind = mirrored && call.kind <= RECEIVE ? (Kind)(SEND + RECEIVE - call.kind) : call.kind;
            if (std::min(kind, ALL_REDUCE) != section) continue;
            char line[200];
            snprintf(line, sizeof line, "%s (count %zu, type %d, root %d, communicator %d)\n", NAMES[kind],
                     call.count, call.type, kind == BROADCAST ? call.peer : 0, call.comm.number);
            for (int peer : peers_of(call)) lists[peer] += line;
        }
    }
    for (auto &[peer, list] : lists) list += "the end of the group";
    return lists;
}

void require_matching_calls(const std::vector<Call> &calls) {
    Mail replies = swap_mail(list_calls(calls, false));
    for (const auto &[peer, list] : list_calls(calls, true)) {
        std::istringstream ours(list), theirs(replies[peer]);
        for (std::string expected, found; getline(ours, expected) && getline(theirs, found);) {
            if (found == expected) continue;
            fault("mismatch with rank %d: expected %s there, found %s", peer, expected.c_str(),
                  found.c_str());
        }
    }
}

template <typename T>
void add_to(void *sums, const char *terms, size_t count) {
    for (size_t i = 0; i < count; i++) {
        T term;
        memcpy(&term, terms + i * sizeof term, sizeof term);
        ((T *)sums)[i] += term;
    }
}

// `next` is how far each rank's data has been read.
void deliver(const Call &call, std::map<int, const char *> &next) {
    size_t bytes = bytes_of(call);
    auto take = [&](int member) { return (next[call.comm.members[member]] += bytes) - bytes; };
    if (call.kind == RECEIVE || call.kind == BROADCAST) memcpy(call.to, take(call.peer), bytes);
    for (int member = 0; member < (int)call.comm.members.size(); member++) {
        if (call.kind == ALL_GATHER || call.kind == SPLIT || (call.kind == ALL_REDUCE && member == 0)) {
            memcpy((char *)call.to + member * bytes, take(member), bytes);
        } else if (call.kind == ALL_REDUCE) {
            (call.type == ncclFloat32 ? add_to<float> : add_to<double>)(call.to, take(member), call.count);
        }
    }
}

// Sends' data goes ahead of collectives', since the two kinds may be mixed in any order.
void run_group(std::vector<Call> calls) {
    require_matching_calls(calls);
    std::stable_partition(calls.begin(), calls.end(), [](const Call &call) { return call.kind <= RECEIVE; });
    Mail mail;
    for (const Call &call : calls) {
        size_t bytes = call.from ? bytes_of(call) : 0;
        for (int peer : peers_of(call)) mail[peer].append((const char *)call.from, bytes);
    }
    mail = swap_mail(mail);
    std::map<int, const char *> next;
    for (const auto &[peer, data] : mail) next[peer] = data.data();
    for (const Call &call : calls) deliver(call, next);
}

ncclResult_t submit(Kind kind, ncclComm_t comm, const void *from, void *to, size_t count, ncclDataType_t type,
                    int peer, cudaStream_t stream) {
    const char *name = NAMES[kind];
    if (!comm || peer < 0 || peer >= (int)comm->members.size()) return ncclInvalidArgument;
    if (kind <= RECEIVE && group_depth == 0) fault("%s is outside a group, where it may wait for ever", name);
    if (!group.empty() && stream != group_stream) fault("%s: the stand-in takes one stream a group", name);
    for (const Call &earlier : group) {
        if (kind <= RECEIVE && earlier.kind == kind && earlier.peer == peer)
            fault("a second %s for one peer in a group can hang NCCL 2.28", name);
    }
    bool reads = kind != RECEIVE && (kind != BROADCAST || peer == comm->me);
    Call call = {kind, *comm, reads ? from : nullptr, to, count, type, peer};
    size_t bytes = bytes_of(call);
    if (reads) emu::require_device_range(name, from, bytes);
    if (kind != SEND)
        emu::require_device_range(name, to, bytes * (kind == ALL_GATHER ? comm->members.size() : 1));
    ncclGroupStart();
    group.push_back(call);
    group_stream = stream;
    return ncclGroupEnd();
}

}  // namespace

// ---------------------------------------------------------------------------------------------------------
// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    std::random_device random;
    *uniqueId = {};
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "emu_nccl.%08x%08x", random(), random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    if (rank < 0 || rank >= nranks || strncmp(commId.internal, "emu_nccl.", 9) != 0)
        return ncclInvalidArgument;
    if (!sockets.empty()) fault("ncclCommInitRank: the stand-in has one world at a time");
    connect_all(commId, nranks, rank);
    *comm = new ncclComm{communicators_made = 0, rank, {}};
    for (int member = 0; member < nranks; member++) (*comm)->members.push_back(member);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *) {
    if (!comm || color < 0) return ncclInvalidArgument;
    emu::synchronize("ncclCommSplit");
    std::array<int, 3> mine = {color, key, comm->members[comm->me]};
    std::vector<std::array<int, 3>> all(comm->members.size());
    run_group({{SPLIT, *comm, &mine, all.data(), sizeof mine, ncclInt8, 0}});
    std::sort(all.begin(), all.end());
    ncclComm *part = *newcomm = new ncclComm{++communicators_made, 0, {}};
    for (const auto &entry : all) {
        if (entry == mine) part->me = (int)part->members.size();
        if (entry[0] == color) part->members.push_back(entry[2]);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    emu::synchronize("ncclCommDestroy");
    run_group({{DESTROY, *comm, nullptr, nullptr, 0, ncclInt8, 0}});
    if (comm->number == 0) {
        for (; !sockets.empty(); sockets.pop_back()) close(sockets.back());
    }
    delete comm;
    return ncclSuccess;
}

// A fault ends the program, so no error is left over. EMU_NCCL_BROKEN stands for a network that has failed.
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *asyncError) {
    *asyncError = getenv("EMU_NCCL_BROKEN") ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t) {
    return "";
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclSuccess        ? "no error"
           : result == ncclRemoteError  ? "the network has failed"
           : result == ncclInvalidUsage ? "invalid usage"
                                        : "invalid argument";
}

// ---------------------------------------------------------------------------------------------------------
// Communication

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (group_depth == 0) return ncclInvalidUsage;
    if (--group_depth > 0 || group.empty()) return ncclSuccess;
    emu::enqueue("NCCL", group_stream, [calls = group] { run_group(calls); });
    group.clear();
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return submit(SEND, comm, sendbuff, nullptr, count, datatype, peer, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return submit(RECEIVE, comm, nullptr, recvbuff, count, datatype, peer, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    if (op != ncclSum || datatype == ncclInt8) fault("ncclAllReduce: the stand-in only sums floats");
    return submit(ALL_REDUCE, comm, sendbuff, recvbuff, count, datatype, 0, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
    return submit(ALL_GATHER, comm, sendbuff, recvbuff, sendcount, datatype, 0, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(BROADCAST, comm, sendbuff, recvbuff, count, datatype, root, stream);
}

#endif
