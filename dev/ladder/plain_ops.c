#include "plain_ops.h"

#define main plain_main
#include "dev/plain.c"  // NOLINT(bugprone-suspicious-include): its functions are static

const struct PlainOps plain = {linear_forward, attention_forward, attention_backward, expert_forward,
                               expert_backward};
