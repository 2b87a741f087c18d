// The prompt, and the window that sampling needs for it.

#include "moe/run/session.h"

enum { LONGEST_WINDOW = 1 << 20 };  // as for --seq-len

static Tokens parse_ids(const char *text, int vocab_size) {
    static const char separators[] = " ,[]\t\r\n";
    Tokens tokens = {.ids = allocate(strlen(text), sizeof(int32_t))};
    for (text += strspn(text, separators); *text; text += strspn(text, separators)) {
        size_t length = strcspn(text, separators);
        long id = strtol(text, NULL, 10);
        if (strspn(text, "0123456789") != length || id >= vocab_size) {
            usage_error("--prompt-ids must be whole numbers from 0 to %d, not '%.*s'", vocab_size - 1,
                        (int)length, text);
        }
        tokens.ids[tokens.count++] = (int32_t)id;
        text += length;
    }
    return tokens;
}

Tokens prompt_tokens(Session *s) {
    const Options *o = &s->o;
    if (o->prompt_ids) return parse_ids(o->prompt_ids, o->vocab_size);
    if (!o->prompt || !*o->prompt) return (Tokens){0};
    Tokens tokens = tokenizer_encode(&s->tokenizer, o->prompt, strlen(o->prompt), "--prompt");
    if (s->tokenizer.bpe) bpe_drop_doubled(s->tokenizer.bpe, &tokens);
    for (size_t i = 0; i < tokens.count; i++) {
        if (tokens.ids[i] >= o->vocab_size) {
            usage_error("--prompt has byte %d, past the model's vocabulary", tokens.ids[i]);
        }
    }
    return tokens;
}

void fit_window_to_prompt(Session *s) {
    Options *o = &s->o;
    if (is_given(o, "seq-len")) return;
    Tokens prompt = prompt_tokens(s);
    size_t needed = prompt.count + o->length;
    if (needed > (size_t)o->seq_len) {
        size_t context = tokenizer_context(&s->tokenizer, o->checkpoint);
        o->seq_len = MAX(o->seq_len, (int)MIN(needed, MIN(context, LONGEST_WINDOW)));
    }
    free(prompt.ids);
}
