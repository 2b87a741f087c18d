// The emulator's switches, for tests in C or C++. Each starts from the environment variable named beside it.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    EMU_FORWARD,  // blocks, warps and lanes run from first to last
    EMU_REVERSE,  // from last to first
} EmuOrder;

typedef enum { EMU_DEVICE_PRESENT, EMU_NO_DEVICE, EMU_NO_DRIVER, EMU_OLD_CODE } EmuDevice;

void emu_set_order(EmuOrder order);       // EMU_ORDER = forward or reverse
void emu_set_capability(int capability);  // EMU_CAPABILITY = 75, 80, 86, 90, ...
void emu_set_memory(size_t bytes);        // EMU_MEMORY, in bytes
void emu_set_device(EmuDevice device);    // EMU_DEVICE = present, no-device, no-driver or old-code

#ifdef __cplusplus
}
#endif
