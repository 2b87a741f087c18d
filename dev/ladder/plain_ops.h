// dev/plain.c's ops, for the first variants of the CPU ladders. The trainer has the same names, so they are
// compiled apart from it, and reached through this table.
#pragma once

extern const struct PlainOps {
    void (*linear_forward)(int in, int out, float *y, const float *x, const float w[][in]);
    void (*attention_forward)(int T, int C, int H, float *y, float p[][T], const float qkv[][3 * C], int t);
    void (*attention_backward)(int T, int C, int H, float dqkv[][3 * C], const float *dy, const float p[][T],
                               const float qkv[][3 * C], int t);
    void (*expert_forward)(int C, int F, float *y, float *h, float *pre, const float *x, const float up[][C],
                           const float down[][F]);
    void (*expert_backward)(int C, int F, float *dx, float dup[][C], float ddown[][F], const float *dy,
                            const float *h, const float *pre, const float *x, const float up[][C],
                            const float down[][F]);
} plain;
