// How an aarch64 program under QEMU reaches a simulator that runs at the host's own speed.
//
// The guest's driver, relay_driver.c, makes each call a system call that no kernel has. QEMU shows that to its plugin,
// relay_plugin.c, on the same thread. Guest and host share their addresses, so every pointer means the same to both.

#include <stdint.h>

enum { RELAY_SYSTEM_CALL = 0x4b494c, RELAY_ARGUMENTS = 12 };

// No function of the driver takes more, or takes anything but integers and pointers. Spare ones are harmless.
#define PARAMETERS                                                                                              \
    uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, uint64_t g, uint64_t h, uint64_t i, \
        uint64_t j, uint64_t k, uint64_t l

struct call {
    const char* function;
    uint64_t arguments[RELAY_ARGUMENTS];
    uint32_t result;
};
