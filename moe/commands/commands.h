// The commands. main.c opens a session for each, except for train, which must first take its folder.
#pragma once

#include "moe/run/census.h"
#include "moe/run/checkpoint.h"
#include "moe/run/report.h"
#include "moe/run/run_folder.h"

void train(Session *s);
void evaluate(Session *s);
void sample(Session *s);
void dump(Session *s);
void inspect(Session *s);
void describe(Session *s);

void report_agreement(Session *s, Census *ours);  // inspect --against. It destroys the model

// The parts of them that train uses too
Score validation_score(Session *s);
void print_sample(Session *s, Tokens prompt, int length);
