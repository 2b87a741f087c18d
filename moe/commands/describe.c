// What a training command would build, as JSON, for tools that plan runs or report on them.

#include "moe/base/random.h"
#include "moe/commands/commands.h"
#include "moe/files/json.h"

// Two runs with the same hash are scored on the same tokens, in the same order.
static void print_validation(const Session *s) {
    Range held_out = s->data.val;
    EvenWindows windows = validation_windows(&s->o, held_out.count, 1);
    int32_t *targets = allocate(windows.length, sizeof(int32_t));
    uint64_t fingerprint = 0;
    for (size_t w = 0; w < windows.count; w++) {
        data_read(held_out.data, held_out.first + even_window_start(windows, w) + 1, windows.length, targets);
        for (size_t t = 0; t < windows.length; t++) fingerprint = hash(fingerprint, targets[t]);
    }
    free(targets);
    printf(", \"validation\": {\"tokens\": %zu, \"hash\": \"%016" PRIx64 "\"}",
           windows.count * windows.length, fingerprint);
}

void describe(Session *s) {
    TensorFile file = {0};
    add_options_metadata(&file, &s->o);
    fputs("{\"options\": ", stdout);
    tensors_print_metadata(stdout, &file);
    tensors_close(&file);
    if (s->o.data) print_validation(s);
    if (s->step_seconds > 0) printf(", \"step_seconds\": %.6g", s->step_seconds);
    printf(", \"parameters\": %zu, \"active_parameters\": %zu, ", s->params.total, s->params.active);
    printf("\"flops_per_token\": %.0f, \"device\": ", flops_per_token(&s->o));
    json_write_string(stdout, s->device.device);
    printf(", \"device_bytes\": %zu}\n", s->device.bytes);
}
