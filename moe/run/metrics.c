// The lines of metrics.jsonl.

#include "moe/files/json.h"
#include "moe/run/report.h"

int busiest_expert(const RouterReport *layer, int experts) {
    int busiest = 0;
    for (int e = 1; e < experts; e++) busiest = layer->load[e] > layer->load[busiest] ? e : busiest;
    return busiest;
}

double max_over_even(const RouterReport *layer, int experts) {
    return layer->load[busiest_expert(layer, experts)] * experts / MAX(1, total_picks(layer, experts));
}

static void log_layer(FILE *out, const RouterReport *layer, double tokens, int experts) {
    fprintf(out, "\"aux\": %.9g, \"z\": %.9g, ", layer->aux / tokens, layer->z / tokens);
    fprintf(out, "\"dropped\": %.9g, ", drop_rate(layer, experts));
    fprintf(out, "\"unserved\": %.9g, ", layer->unserved / tokens);
    fprintf(out, "\"max_over_even\": %.6g, ", max_over_even(layer, experts));
    fprintf(out, "\"entropy\": %.6g, \"load\": [", layer->entropy / tokens);
    for (int e = 0; e < experts; e++) fprintf(out, "%s%.0f", e ? ", " : "", layer->load[e]);
    fputs("]}", out);
}

// `traffic` is summed over the ranks.
static void log_ranks(FILE *out, const double *traffic) {
    fprintf(out, "\"ranks\": %d, \"exchanged_bytes\": %.0f, ", ranks.count,
            traffic[EXCHANGED_BYTES] / ranks.count);
    fprintf(out, "\"reduced_bytes\": %.0f, ", traffic[REDUCED_BYTES] / ranks.count);
    fprintf(out, "\"buffer_bytes\": %.0f, ", traffic[BUFFER_BYTES] / ranks.count);
    fprintf(out, "\"imbalance\": %.6g, ", rank_imbalance(traffic));
}

void log_step(FILE *out, const Session *s, double seconds) {
    const Options *o = &s->o;
    const Report *report = &s->report;
    int step = s->position.step;
    fprintf(out,
            "{\"step\": %d, \"tokens\": %" PRIu64 ", \"loss\": %.9g, \"lr\": %.9g, \"grad_norm\": %.9g, ",
            step, s->position.tokens, report->loss / report->tokens, learning_rate(o, s->position.ramp, step),
            report->grad_norm);
    if (ranks.count > 1) log_ranks(out, report->traffic);
    fprintf(out, "\"step_ms\": %.3f, \"layers\": [", 1e3 * seconds);
    for (int first = first_moe_layer(o), l = first; l < o->layers; l++) {
        fprintf(out, "%s{\"layer\": %d, ", l > first ? ", " : "", l);
        log_layer(out, &report->layers[l], report->tokens, o->experts);
    }
    fputs("]}\n", out);
}

void write_source_losses(FILE *out, const Score *score) {
    for (int i = 0; i < score->sources->count; i++) {
        fputs(i ? ", {\"path\": " : ", \"sources\": [{\"path\": ", out);
        json_write_escaped(out, score->sources->paths[i]);
        fprintf(out, isfinite(score->source_loss[i]) ? ", \"loss\": %.9g}" : ", \"loss\": null}",
                score->source_loss[i]);
    }
    if (score->sources->count) fputc(']', out);
}

void log_validation(FILE *out, int step, Score score) {
    fprintf(out, "{\"step\": %d, \"val_loss\": %.9g", step, score.loss);
    if (!isnan(score.bits_per_byte)) fprintf(out, ", \"val_bits_per_byte\": %.9g", score.bits_per_byte);
    if (score.trained_on) fputs(", \"held_out\": false", out);
    write_source_losses(out, &score);
    fputs("}\n", out);
}
