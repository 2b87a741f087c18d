// How many threads there are and how they wait, with or without OpenMP.
#pragma once

#include <stdbool.h>

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#define omp_set_num_threads(threads) ((void)(threads))
#endif

// Makes a thread that waits for the others sleep, after a brief spin. Call it before anything is read or
// written: it may start the program again.
void threads_wait_passively(char **argv);
const char *program_path(void);  // what that starts; perhaps relative
// The number that was asked for; if that is 0, OMP_NUM_THREADS; or else one for each of `cores`.
void threads_set_count(int asked, double cores);
// Lowers a count that the user did not choose to what is worth waking for a layer's forward pass.
void threads_fit_work(int asked, double layer_flops);
// The same for sampling, by the weights that a token reads in a layer.
void threads_fit_bytes(int asked, double layer_bytes);

// From here on, a count that the user did not choose also falls whenever other programs take the cores. It
// never rises past today's, for which the model's scratch memory is sized.
void threads_start_pace(int asked);
void threads_keep_pace(void);  // between batches
// What that decides, when `threads` have lately had the use of `cores`, and been preempted this often in each
// second of processor time.
int threads_that_fit(int threads, double cores, double preemptions);
