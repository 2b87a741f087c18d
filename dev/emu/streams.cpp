// Streams, events and graphs.
//
// All streams feed one queue, which runs only when the host waits for something. That is one of the orders
// that hardware may choose, and the one in which a host that forgot to wait sees stale data.
#include <chrono>
#include <optional>

#include "internal.h"

namespace emu {

struct Work {
    const char *name;
    std::function<void()> run;
    bool opens_all;
};

// During a capture: for each stream, how many of its pieces of work are known to come before some point.
typedef std::map<cudaStream_t, int> Progress;

}  // namespace emu

struct CUstream_st {};

struct CUevent_st {
    bool timed;
    std::optional<std::chrono::steady_clock::time_point> time = {};  // once the queue has reached it
    emu::Progress progress = {};  // not empty if it was last recorded in a capture
};

struct CUgraph_st {
    std::vector<emu::Work> work;
};

struct CUgraphExec_st : CUgraph_st {};

namespace emu {

constexpr size_t QUEUE_LIMIT = 4096;

static std::vector<Work> queue;

static struct {
    cudaGraph_t graph;  // null unless a capture is under way
    cudaStream_t origin;
    std::map<cudaStream_t, Progress> streams;  // those that take part
} capture;

void run_queue() {
    if (queue.empty()) return;
    for (const Work &work : queue) {
        if (work.opens_all) open_device_memory(true);
        current_work = work.name;
        work.run();
    }
    current_work = nullptr;
    queue.clear();
    open_device_memory(false);
}

void refuse_during_capture(const char *caller) {
    if (capture.graph) fault("%s is not allowed while a stream is being captured", caller);
}

void synchronize(const char *caller) {
    refuse_during_capture(caller);
    run_queue();
}

void enqueue(const char *name, cudaStream_t stream, const std::function<void()> &work, bool opens_all) {
    if (!capture.graph) {
        queue.push_back({name, work, opens_all});
        if (settings().blocking || queue.size() >= QUEUE_LIMIT) run_queue();
        return;
    }
    if (!capture.streams.count(stream)) {
        current_work = name;
        fault("its stream is not part of the capture under way, so the graph would leave it out");
    }
    capture.streams[stream][stream]++;
    capture.graph->work.push_back({name, work, opens_all});
}

}  // namespace emu

using emu::capture;

// ---------------------------------------------------------------------------------------------------------
// Streams

cudaError_t cudaStreamCreate(cudaStream_t *pStream) {
    *pStream = new CUstream_st;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned) {
    return cudaStreamCreate(pStream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
    emu::synchronize("cudaStreamSynchronize");
    return cudaSuccess;
}

// Work runs only when the host waits, so to ask is to wait.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaDeviceSynchronize() {
    emu::synchronize("cudaDeviceSynchronize");
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------------------
// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = new CUevent_st{!(flags & cudaEventDisableTiming)};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    emu::run_queue();  // it may be in there
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->time.reset();
    event->progress.clear();
    if (capture.streams.count(stream)) {
        event->progress = capture.streams[stream];
        return cudaSuccess;
    }
    emu::enqueue("cudaEventRecord", stream, [event] { event->time = std::chrono::steady_clock::now(); });
    return cudaSuccess;
}

// The one queue already keeps the order. In a capture, waiting is also how a stream forks from it and joins.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (!capture.graph) return cudaSuccess;
    if (event->progress.empty())
        emu::fault("cudaStreamWaitEvent: the event was recorded outside the capture");
    emu::Progress &known = capture.streams[stream];
    for (auto [other, count] : event->progress) known[other] = std::max(known[other], count);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (!event->progress.empty()) emu::fault("cudaEventSynchronize: the event was recorded in a capture");
    emu::synchronize("cudaEventSynchronize");
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return cudaEventSynchronize(event);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    if (!start->timed || !end->timed) return cudaErrorInvalidResourceHandle;
    if (!start->time || !end->time) return cudaErrorNotReady;
    *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------------------
// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    emu::refuse_during_capture("cudaStreamBeginCapture");
    if (!stream) emu::fault("cudaStreamBeginCapture: the default stream cannot be captured");
    capture.graph = new CUgraph_st;
    capture.origin = stream;
    capture.streams[stream][stream] = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *pCaptureStatus) {
    *pCaptureStatus =
        capture.streams.count(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    if (!capture.graph || stream != capture.origin) emu::fault("cudaStreamEndCapture: no capture began here");
    for (auto &[other, progress] : capture.streams) {
        if (capture.streams[stream][other] == progress[other]) continue;
        emu::fault("cudaStreamEndCapture: a stream forked from the capture and did not join it again");
    }
    *pGraph = capture.graph;
    capture = {};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph, unsigned long long) {
    *pGraphExec = new CUgraphExec_st{*graph};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
    emu::refuse_during_capture("cudaGraphLaunch");
    for (const emu::Work &work : graphExec->work) emu::enqueue(work.name, stream, work.run, work.opens_all);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
    delete graphExec;
    return cudaSuccess;
}
