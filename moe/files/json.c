#include "moe/files/json.h"

#include <ctype.h>

// A tokenizer of 260,000 tokens has under 2 million values, nested 6 deep.
enum { MOST_VALUES = 10 * 1000 * 1000, MOST_DEPTH = 32 };

#define SCALAR_LETTERS "0123456789+-.EINaefilnrstuy"  // Python also writes NaN and Infinity

static __attribute__((noreturn)) void expected(const Json *json, size_t at, const char *what) {
    fail("%s: its %s is malformed: expected %s at byte %zu of the JSON, found '%.16s'", json->path,
         json->part, what, at, json->source + at);
}

// ----------------------------------------------------------------------------------------------------------
// Parsing

static char peek(Json *json) {
    if (json->source[json->at] <= ' ') json->at += strspn(json->source + json->at, " \t\r\n");
    return json->source[json->at];
}

static void expect(Json *json, char c) {
    if (peek(json) != c) expected(json, json->at, (char[]){'\'', c, '\'', 0});
    json->at++;
}

// Steps through an object or array. `index` counts its values so far.
static bool has_next(Json *json, const char brackets[2], size_t index) {
    if (index == 0) expect(json, brackets[0]);
    if (peek(json) == brackets[1]) {
        json->at++;
        return false;
    }
    if (index > 0) expect(json, ',');
    return true;
}

// The four digits of a \u escape.
static unsigned code_unit(Json *json) {
    char digits[5] = {0};
    for (int i = 0; i < 4; i++) {
        digits[i] = json->source[json->at];
        if (!isxdigit((unsigned char)digits[i])) expected(json, json->at, "a hexadecimal digit");
        json->at++;
    }
    return (unsigned)strtoul(digits, NULL, 16);
}

static uint32_t read_escape(Json *json) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    char letter = json->source[json->at];
    const char *known = letter ? strchr(letters, letter) : NULL;
    if (!known && letter != 'u') expected(json, json->at, "an escape");
    json->at++;
    unsigned code = known ? (unsigned)meanings[known - letters] : code_unit(json);
    if (code >> 10 == 0xD800 >> 10 && strncmp(json->source + json->at, "\\u", 2) == 0) {
        json->at += 2;
        code = 0x10000 + ((code & 0x3FF) << 10) + (code_unit(json) & 0x3FF);
    }
    return code;
}

// A string's contents and a NUL take no more room than it did with its quotes.
static Slice read_string(Json *json) {
    char *out = json->strings + json->at++;
    size_t size = 0;
    for (char c; (c = json->source[json->at]) != '"';) {
        if ((unsigned char)c < ' ') expected(json, json->at, "the end of a string");
        json->at++;
        if (c == '\\') {
            size += utf8_write(read_escape(json), out + size);
        } else {
            out[size++] = c;
        }
    }
    json->at++;
    out[size] = 0;
    return (Slice){out, size};
}

// A number or a word, whose spelling is left for its reader to judge.
static Slice read_word(Json *json) {
    const char *start = json->source + json->at;
    char *out = json->strings + json->at;
    size_t size = 0;
    for (; start[size] && strchr(SCALAR_LETTERS, start[size]); size++) out[size] = start[size];
    if (size == 0) expected(json, json->at, "a value");
    json->at += size;
    return (Slice){out, size};
}

// NOLINTNEXTLINE(misc-no-recursion): MOST_DEPTH bounds it
static void read_value(Json *json, Slice key, int depth) {
    if (depth > MOST_DEPTH) expected(json, json->at, "no more than 32 levels of nesting");
    if (json->count == MOST_VALUES) expected(json, json->at, "no more than 10 million values");
    json->root = with_room(json->root, &json->room, json->count + 1, sizeof(JsonValue));
    size_t index = json->count++;
    JsonValue value = {.key = key, .kind = peek(json)};
    value.text = (Slice){json->strings + json->at, 0};
    if (value.kind == '[') {
        for (size_t i = 0; has_next(json, "[]", i); i++) read_value(json, (Slice){"", 0}, depth + 1);
    } else if (value.kind == '{') {
        for (size_t i = 0; has_next(json, "{}", i); i++) {
            if (peek(json) != '"') expected(json, json->at, "a key");
            Slice name = read_string(json);
            expect(json, ':');
            read_value(json, name, depth + 1);
        }
    } else if (value.kind == '"') {
        value.text = read_string(json);
    } else {
        value.text = read_word(json);
        value.kind = 0;
    }
    value.span = (int32_t)(json->count - index);
    json->root[index] = value;
}

Json json_parse(const char *path, const char *part, Slice source) {
    Json json = {path, part, source.at, .strings = allocate(source.size + 1, 1)};
    read_value(&json, (Slice){"", 0}, 1);
    peek(&json);
    if (json.at != source.size) expected(&json, json.at, "the end");
    return json;
}

void json_free(Json *json) {
    free(json->root);
    free(json->strings);
}

// ----------------------------------------------------------------------------------------------------------
// Reading the tree

const JsonValue *json_require(const Json *json, const JsonValue *value, char kind) {
    if (value->kind != kind) expected(json, value->text.at - json->strings, (char[]){'\'', kind, '\'', 0});
    return value;
}

const char *json_string(const Json *json, Slice text) {
    if (strlen(text.at) != text.size) expected(json, text.at - json->strings, "no NUL in the string");
    return text.at;
}

size_t json_size(const Json *json, const JsonValue *value) {
    Slice text = value->text;
    if (value->kind || text.size > 18 || strspn(text.at, "0123456789") != text.size)
        expected(json, text.at - json->strings, "a size");
    return strtoull(text.at, NULL, 10);
}

const JsonValue *json_child(const JsonValue *parent, const JsonValue *child) {
    if (!parent) return NULL;
    child = child ? child + child->span : parent + 1;
    return child < parent + parent->span ? child : NULL;
}

const JsonValue *json_get(const JsonValue *object, const char *key) {
    JSON_EACH(member, object) {
        if (strcmp(member->key.at, key) == 0) return !member->kind && json_is(member, "null") ? NULL : member;
    }
    return NULL;
}

bool json_is(const JsonValue *value, const char *text) {
    return value && value->text.size == strlen(text) && strcmp(value->text.at, text) == 0;
}

// ----------------------------------------------------------------------------------------------------------
// Writing

void json_write_string(FILE *out, const char *text) {
    fputc('"', out);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\') fputc('\\', out);
        fprintf(out, (unsigned char)*text < ' ' ? "\\u%04x" : "%c", *text);
    }
    fputc('"', out);
}

void json_write_escaped(FILE *out, const char *text) {
    char *escaped = NULL;
    FILE *stream = open_string(&escaped, NULL);
    print_escaped(stream, "%s", text);
    close_string(stream);
    json_write_string(out, escaped);
    free(escaped);
}
