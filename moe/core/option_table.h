// The rows of the option table, for the parser and for --help.
#pragma once

#include "moe/core/options.h"

typedef enum { INTEGER, INTEGER64, NUMBER, CHOICE, FLAG, TEXT, PATH, PATHS } OptionType;

typedef enum {
    UNSTORED,  // belongs to the machine or to one command line
    RESUMED,   // kept in a checkpoint, for --resume alone
    STORED,    // kept in a checkpoint, and may be overridden
    OUTPUT,    // the same, and it changes the model's output, so a program without it refuses the checkpoint
    FIXED,     // as OUTPUT, but the tensors depend on it, so it cannot be overridden
} Storage;

typedef struct {
    const char *name;  // NULL for a heading
    OptionType type;
    size_t offset;  // in Options
    double min, max;
    const char *values;    // "a|b" for a choice, or else what --help calls the value
    const char *fallback;  // the default, or NULL if the preset or other options decide it
    Storage storage;
    unsigned commands;  // a bit for each Command that takes it
    const char *help;
} OptionSpec;

// An option's value under each preset, and the models that it suits.
enum { PRESET_COUNT = 5 };
enum {
    ANY_MODEL = 0,
    NEW_MODEL = 1,  // it was tuned with the recipe's first weights, and is not given to a checkpoint's
    UNTIED = 2,     // it would not suit an embedding that is also the head
    RATE = 4,       // it goes with the optimiser and the preset's size
};
typedef struct {
    const char *name;
    int suits;
    const char *values[PRESET_COUNT];  // a preset with none takes the first
} RecipeRow;
// --recipe classic is the options' own defaults and the presets. --recipe fast changes some of both.
extern const RecipeRow presets[], fast_recipe[];
extern const int preset_rows, fast_recipe_rows;

static inline const char *recipe_value(const RecipeRow *row, int preset) {
    return row->values[preset] ? row->values[preset] : row->values[0];
}

extern const OptionSpec option_table[];
extern const int option_count;

void print_help(void);
