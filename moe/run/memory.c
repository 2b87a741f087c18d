// Fitting a micro-batch into the device's memory.

#include "moe/base/machine.h"
#include "moe/run/session.h"

// A batch that we choose leaves the rest free for what is not counted: kernels' code, graphs, NCCL's buffers,
// and each allocation's rounding.
#define COMFORTABLE_SHARE 0.95

// The same step in micro-batches of `batch` rows. That must divide --batch.
static Options split(Options o, int batch) {
    int parts = o.batch / batch;
    o.batch = batch;
    if (!takes_gradients(&o)) return o;
    o.grad_accum *= parts;
    o.micro_batches *= parts;
    return o;
}

static DeviceInfo measure(const Backend *backend, Options o) {
    return backend->measure(&o, takes_gradients(&o));
}

static bool fits(DeviceInfo device, double share) {
    double room = device.is_gpu ? (double)device.free_bytes : memory_limit("").amount;
    return (double)(device.bytes + (share < 1 ? device.spare_bytes : 0)) <= share * room;
}

bool parameters_fit(const Backend *backend, const Options *o, double share) {
    DeviceInfo device = measure(backend, *o);
    device.bytes = device.parameter_bytes;
    return fits(device, share);
}

// The largest divisor of --batch that fits in this share of the memory, or 0.
static int largest_batch(const Backend *backend, const Options *o, double share) {
    for (int parts = 1; parts <= MIN(o->batch, MAX_MICRO_BATCHES / o->micro_batches); parts++) {
        if (o->batch % parts != 0) continue;
        if (fits(measure(backend, split(*o, o->batch / parts)), share)) return o->batch / parts;
    }
    return 0;
}

// `batch` is one that would fit, or 0.
static __attribute__((noreturn)) void refuse(DeviceInfo device, const Options *o, int batch) {
    Limit limit = memory_limit("");
    const char *room = device.is_gpu  ? format("the GPU has %s free", human_bytes(device.free_bytes).text)
                       : limit.set_by ? format("%s allows %s", limit.set_by, human_bytes(limit.amount).text)
                                      : format("the machine has %s", human_bytes(limit.amount).text);
    const char *cure =
        !batch ? "No --batch is small enough: lower --seq-len, --experts, --expert-dim, --dim or --layers"
        : takes_gradients(o)
            ? format("The same step fits with --batch %d --grad-accum %d", batch, split(*o, batch).grad_accum)
            : format("It fits with --batch %d", batch);
    fail("this run needs %s of %smemory, %s of it for parameters, and %s. %s", human_bytes(device.bytes).text,
         device.is_gpu ? "GPU " : "", human_bytes(device.parameter_bytes).text, room, cure);
}

static void note_split(DeviceInfo whole, const Options *o, int batch) {
    note("--batch %d needs %s of memory, so each step takes the same tokens as --batch %d --grad-accum %d",
         o->batch, human_bytes(whole.bytes).text, batch, split(*o, batch).grad_accum);
    bool has_capacity = o->capacity_factor > 0 || o->routing == EXPERT_CHOICE;
    if (o->experts == 1 || (o->aux_scope > PER_MICRO_BATCH && !has_capacity)) return;
    note("the balance loss and any capacity go by the micro-batch: now %d tokens, not %d, which is stricter",
         batch * o->seq_len, o->batch * o->seq_len);
}

DeviceInfo fit_to_memory(const Backend *backend, Options *o) {
    DeviceInfo whole = measure(backend, *o);
    bool is_fixed = is_given(o, "batch") || o->command == DUMP;  // which shows one micro-batch
    // A resumed run keeps its batch while it can, and so repeats bit for bit.
    int batch = (is_fixed || o->resume) && fits(whole, 1) ? o->batch : 0;
    if (!batch) batch = largest_batch(backend, o, COMFORTABLE_SHARE);
    if (!batch) batch = largest_batch(backend, o, 1);
    if (!batch || (is_fixed && batch < o->batch)) refuse(whole, o, batch);

    int agreed = o->batch;  // the smallest of the ranks' choices
    while (o->batch % agreed != 0 || ranks_any(batch < agreed)) agreed--;
    if (agreed == o->batch) return whole;
    if (takes_gradients(o)) note_split(whole, o, agreed);
    *o = split(*o, agreed);
    return measure(backend, *o);
}
