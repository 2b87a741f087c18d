// The CUDA ladders. They are one program, so that the trainer that they all include is compiled only once.

#include "attention_backward.cuh"
#include "dispatch.cuh"
#include "gemm_forward.cuh"
#include "gemm_gradient.cuh"
#include "layer.cuh"
#include "rmsnorm.cuh"
#include "router.cuh"

static const struct {
    const char *file, *title;
    void (*run)();
} LADDERS[] = {
    {"dev/cuda/rmsnorm", "RMSNorm, forward", [] { rmsnorm::run(FORWARD); }},
    {"dev/cuda/rmsnorm", "RMSNorm, backward", [] { rmsnorm::run(BACKWARD); }},
    {"dev/cuda/router", "Router, forward: softmax and top-k", for_each_layer_shape<router::climb_forward>},
    {"dev/cuda/router", "Router, backward", for_each_layer_shape<router::climb_backward>},
    {"dev/cuda/dispatch", "Dispatch: sorting the picks by expert",
     for_each_layer_shape<dispatch::set_up_and_climb>},
    {"dev/cuda/dispatch", "Combine: summing each token's picks",
     for_each_layer_shape<combining::set_up_and_climb>},
    {"dev/cuda/attention", "Attention, forward", attention::for_each_shape<attention::climb_forward>},
    {"dev/cuda/attention", "Attention, backward", attention::for_each_shape<attention::climb_backward>},
    {"dev/cuda/gemm_forward", "Grouped GEMM, forward: the up projection and SwiGLU",
     for_each_layer_shape<gemm_forward::set_up_and_climb>},
    {"dev/cuda/gemm_gradient", "Grouped GEMM, weight gradient: the up projection's",
     for_each_layer_shape<gemm_gradient::set_up_and_climb>},
    {"dev/cuda/layer", "Whole MoE layer, forward", for_each_layer_shape<layer::climb_forward>},
    {"dev/cuda/layer", "Whole MoE layer, backward", for_each_layer_shape<layer::climb_backward>},
};

int main(int argc, char **argv) {
    ladder_start("CUDA ladders", this_card(), argc, argv);
    if (card.capability < 80) {
        printf("\nThe CUDA ladders are skipped: they are in bf16, which needs sm_80, and %s is sm_%d.\n",
               card.name, card.capability);
        return 0;
    }
    for (const auto &ladder : LADDERS) {
        ladder_title(ladder.title);
        if (ladder_chosen(ladder.file)) ladder.run();
    }
    return ladder_finish();
}
