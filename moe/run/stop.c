// Asking a run to stop and save: Ctrl-C, SIGTERM, or SIGHUP from a closed terminal.

#include <signal.h>
#include <unistd.h>

#include "moe/run/saver.h"

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};
static _Atomic double requested_at;  // or 0

static void on_signal(int number) {
    static const char notice[] = "\nstopping after this step, to save. Ctrl-C again quits without saving\n";
    // One Ctrl-C can arrive twice: from the terminal, and again from `timeout` or, later, from a launcher.
    double now = seconds_now(), echo_seconds = ranks.count > 1 ? 2 : 0.1;
    int saved_errno = errno;
    if (requested_at == 0) {
        requested_at = now;
        if (number == SIGINT && is_lead()) (void)!write(STDERR_FILENO, notice, sizeof notice - 1);
    } else if (number == SIGINT && now - requested_at > echo_seconds) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
    errno = saved_errno;
}

static void handle_with(void (*handler)(int)) {
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        struct sigaction before;
        sigaction(stop_signals[i], NULL, &before);
        if (stop_signals[i] == SIGHUP && before.sa_handler == SIG_IGN) continue;  // nohup means carry on
        sigaction(stop_signals[i], &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
    }
}

void stop_catch_signals(void) {
    handle_with(on_signal);
    signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `| tee`, and the save must outlive that
}

void stop_release_signals(void) {
    handle_with(SIG_DFL);
}

bool stop_requested(void) {
    return requested_at > 0;
}
