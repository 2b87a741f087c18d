#include "moe/core/muon.h"

// Five iterations are those of Muon's authors and of torch.optim.Muon: one quintic, five times over.
// In the shorter lists each quintic is the one nearest to 1, at its worst, over the range that the one before
// leaves (Amsel et al., The Polar Express). Each list takes singular values from the one named, up to 1, to
// within a third of 1.
#define USUAL \
    { 3.4445, -4.7750, 2.0315 }
// clang-format off
static const Quintic quintics[][5] = {
    [2] = {{7.1083, -19.4353, 13.8817}, {2.7707, -2.0317, 0.4449}},                               // 0.036
    [3] = {{8.0567, -23.0937, 16.7303}, {3.6621, -2.6873, 0.5162}, {2.7381, -2.0060, 0.4422}},    // 0.009
    [4] = {{8.3357, -24.1732, 17.5719}, {4.0607, -2.9628, 0.5465}, {3.6516, -2.6807, 0.5157},
           {2.7207, -1.9924, 0.4407}},                                                            // 0.0022
    [5] = {USUAL, USUAL, USUAL, USUAL, USUAL},                                                    // 0.002
};
// clang-format on

Quintic newton_schulz_quintic(int index, int iterations) {
    return quintics[iterations][index];
}

MuonMatrix *muon_matrices(const Params *params, int *count) {
    MuonMatrix *list = NULL;
    size_t room = 0;
    *count = 0;
    for (int i = 0; i < params->count; i++) {
        const Param *p = &params->list[i];
        int cols = (int)p->shape.dims[p->shape.ndim - 1];
        for (size_t offset = 0, n = 0; p->muon && offset < p->size; n++) {
            int rows = p->stack.rows[n % p->stack.count];
            list = with_room(list, &room, *count + 1, sizeof *list);
            list[(*count)++] = (MuonMatrix){i, offset, rows, cols};
            offset += (size_t)rows * cols;
        }
    }
    return list;
}
