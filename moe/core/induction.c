// Text repeats itself. After "Mrs Dursley said ... Mrs", a good guess is "Dursley": whatever followed this
// token last time. A transformer makes that guess with two attention heads in different layers:
//
//                    Mrs    Dursley   said   ...   Mrs
//   TOKEN            Mrs    Dursley   said         Mrs        from the embedding
//   BEFORE                  Mrs       Dursley                 layer 0 copies TOKEN from one place back
//   GUESS                                          Dursley    layer 1 looks for a BEFORE that equals its own
//                                                             TOKEN, and copies the TOKEN that it finds there
//
// The second is the induction head (Olsson et al., arXiv 2209.11895). Neither head is of use without the
// other, so gradient descent takes thousands of steps to stumble on the pair, and a short run never does.
// Here we write them into head 0 of the first two layers. They are ordinary weights, and train like the rest.

#include "moe/base/random.h"
#include "moe/core/params.h"

#define CONSTANT_SIZE 0.55  // times the length of a random embedding
#define QUIET 0.3           // shrinks the embedding's noise where the heads write
#define LOOK_BACK_GAIN 2.2  // QK-norm's weights, which set how sharply each head attends
#define MATCH_GAIN 1.4
#define GUESS_LOGIT 3.2  // what the head adds to the logit of a token whose code is in GUESS

// The residual stream's channel 0 holds a constant. Three bands of channels follow, and each holds a token's
// code. The rest are left alone.
enum { CONSTANT };
typedef enum { TOKEN, BEFORE, GUESS } Band;

static int band_width(const Options *o) {
    return MIN(o->head_size, (o->dim - 1) / 3);
}

// Which element of a code this channel holds in this band, or -1. A tied head can read only TOKEN.
static int place_in(Band band, int channel, const Options *o) {
    if (band == GUESS && o->tie_embeddings) band = TOKEN;
    int place = channel - 1 - (int)band * band_width(o);
    return place >= 0 && place < band_width(o) ? place : -1;
}

// A token's code is random signs, so its dot product is large with itself, and small with any other.
static double code(int token, int place, const Options *o) {
    return hash(hash(o->seed, token), place) & 1 ? 1 : -1;
}

static double wire_embedding(int token, int channel, double random, const Options *o) {
    if (channel == CONSTANT) return o->embed_std * CONSTANT_SIZE * sqrt(o->dim);
    if (place_in(TOKEN, channel, o) >= 0) return o->embed_std * code(token, place_in(TOKEN, channel, o), o);
    bool is_written_later = place_in(BEFORE, channel, o) >= 0 || place_in(GUESS, channel, o) >= 0;
    return is_written_later ? QUIET * random : random;
}

// RoPE turns elements i and i + half of a head by an angle that grows with the position: quickly for a small
// i, and hardly at all for a large one. So the fast pairs can tell places apart, and the slow ones can
// compare tokens however far apart they are.
static bool is_fast(int element, const Options *o) {
    return element % (o->head_size / 2) < MAX(1, o->head_size / 8);
}

// The slow elements are numbered from 0, and the others get a negative number.
static int slow_number(int element, const Options *o) {
    int half = o->head_size / 2;
    return 2 * (element % half - half / 2) + element / half;
}

typedef enum { QUERY, KEY, VALUE } Part;

// Layer 0 reads only the constant, so its scores depend on position alone. In each fast pair the key is
// (1, 0), and the query is that turned back by one place. After RoPE it lines up with the key before it.
static double look_back(Part part, int element, int channel, const Options *o) {
    if (channel != CONSTANT || !is_fast(element, o)) return 0;
    int half = o->head_size / 2;
    double angle = part == KEY ? 0 : -pow(o->rope_theta, -(double)(element % half) / half);
    return element < half ? cos(angle) : sin(angle);
}

// In layer 1 the query is TOKEN and the key is BEFORE.
static double match(Part part, int element, int channel, const Options *o) {
    int place = place_in(part == QUERY ? TOKEN : BEFORE, channel, o);
    return place >= 0 && place == slow_number(element, o);
}

static double wire_qkv(int layer, int row, int channel, double random, const Options *o) {
    int first_rows[] = {0, attention_width(o), attention_width(o) + o->kv_heads * o->head_size};
    Part part = row >= first_rows[VALUE] ? VALUE : row >= first_rows[KEY] ? KEY : QUERY;
    int element = row - first_rows[part];
    if (element >= o->head_size) return random;  // another head's
    if (part == VALUE) return place_in(TOKEN, channel, o) == element;
    return (layer == 0 ? look_back : match)(part, element, channel, o);
}

static double wire(const Param *p, int row, int column, double random, const Options *o) {
    if (p->role == EMBED) return wire_embedding(row, column, random, o);
    if (p->role == QKV) return wire_qkv(p->layer, row, column, random, o);
    if (p->role == ATTN_OUT) {  // the value was normalised, so it is scaled back to the embedding's size
        return place_in(p->layer == 0 ? BEFORE : GUESS, row, o) == column ? o->embed_std : random;
    }
    if (p->role == HEAD) {
        int place = place_in(GUESS, column, o);
        return place >= 0 ? GUESS_LOGIT / band_width(o) * code(row, place, o) : random;
    }
    if (p->layer == 0) return is_fast(column, o) ? LOOK_BACK_GAIN : 1;  // Q_NORM and K_NORM
    return slow_number(column, o) >= 0 ? MATCH_GAIN : 1;
}

void induction_wire(float *values, const Param *p, size_t offset, size_t count, const Options *o) {
    bool is_attention = p->role == QKV || p->role == Q_NORM || p->role == K_NORM || p->role == ATTN_OUT;
    if (p->role != EMBED && p->role != HEAD && !(is_attention && p->layer < 2)) return;
    size_t columns = p->shape.dims[p->shape.ndim - 1];
    for (size_t i = 0; i < count; i++) {
        values[i] =
            (float)wire(p, (int)((offset + i) / columns), (int)((offset + i) % columns), values[i], o);
    }
}
