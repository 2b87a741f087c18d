// How the ranks find each other: rank 0 listens, and the others call it.
#pragma once

#include <stddef.h>

#include "moe/ranks/launcher.h"

// Fills in a socket to each of the other ranks in turn or, on those, the one socket to rank 0. Returns how
// many, or fails if they have not all met within the time-out.
int rendezvous(int *sockets, const Launch *launch);

// These move all of the bytes within the time-out, or return false.
bool socket_send(int fd, const void *bytes, size_t size);
bool socket_receive(int fd, void *bytes, size_t size);
