// The groups of tests that test_moe.c runs, one a file.
#pragma once

#include "dev/tests/support/rig.h"

void primitive_tests(void);
void case_tests(const Subject *subject);
void inference_tests(void);
void precision_tests(void);
void cuda_tests(void);
void rank_tests(void);
void launch_tests(void);
void command_tests(void);
void run_tests(void);
void recipe_tests(void);
void minutes_tests(void);
void layer_tests(void);
void file_tests(void);
void data_tests(void);
void split_tests(void);
void held_out_tests(void);
void mix_tests(void);
void tour_tests(void);
void plain_tests(void);
void released_tests(void);
void tokenizer_tests(void);
void diagnostic_tests(void);
void router_tests(void);
void machine_tests(void);
