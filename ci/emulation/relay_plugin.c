// The QEMU plugin that hands the guest's calls to the simulator, which KILN_SIM_LIBRARY names.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "relay.h"

// From QEMU's qemu-plugin.h. A system call has seven more arguments, which are not needed.
typedef void system_call_hook(uint64_t plugin, unsigned processor, int64_t number, uint64_t first);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, system_call_hook* hook);
int qemu_plugin_version = 4;

static void* simulator;

static void answer(uint64_t plugin, unsigned processor, int64_t number, uint64_t first) {
    if (number == RELAY_SYSTEM_CALL) {
        struct call* call = (struct call*)first;
        uint32_t (*function)(PARAMETERS) = dlsym(simulator, call->function);
        uint64_t* a = call->arguments;
        call->result = function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
    }
}

int qemu_plugin_install(uint64_t plugin) {
    simulator = dlopen(getenv("KILN_SIM_LIBRARY"), RTLD_NOW);
    if (!simulator) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    qemu_plugin_register_vcpu_syscall_cb(plugin, answer);
    return 0;
}
