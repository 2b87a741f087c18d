// Reading JSON into a tree, and writing its strings.
#pragma once

#include "moe/base/text.h"

// A tree lies flat in one array: each value is followed by those inside it.
typedef struct {
    Slice key;     // in an object
    Slice text;    // a string's contents, or how any other scalar is written. Both slices end with a NUL
    int32_t span;  // this value and all inside it
    char kind;     // '{', '[', '"', or 0 for a number, true, false and null
} JsonValue;

typedef struct {
    const char *path, *part;  // for messages: a file, and what in it this is
    const char *source;
    size_t at;  // how much of that has been read
    JsonValue *root;
    size_t count, room;  // of the values
    char *strings;       // holds each value's key and text, at the place that it had in the source
} Json;

// These fail on anything unexpected, naming the file and the place.
Json json_parse(const char *path, const char *part, Slice source);  // which has a NUL after it
const JsonValue *json_require(const Json *json, const JsonValue *value, char kind);
const char *json_string(const Json *json, Slice text);  // a key or a text, which must hold no NUL
size_t json_size(const Json *json, const JsonValue *value);

void json_free(Json *json);

// These take NULL for a value that is missing, so that look-ups can be chained.
const JsonValue *json_get(const JsonValue *object, const char *key);  // NULL if it is missing or null
bool json_is(const JsonValue *value, const char *text);               // such as "BPE" or "true"
// Steps through an object or array: `child` is NULL to get the first, and NULL comes after the last.
const JsonValue *json_child(const JsonValue *parent, const JsonValue *child);
#define JSON_EACH(child, parent)                                      \
    for (const JsonValue *child##_parent = (parent), *(child) = NULL; \
         ((child) = json_child(child##_parent, child));)

void json_write_string(FILE *out, const char *text);   // which must be UTF-8
void json_write_escaped(FILE *out, const char *text);  // any bytes, as print_escaped shows them
