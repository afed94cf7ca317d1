/* A stand-in for NVIDIA's libnvidia-ml.so.1. FAKE_GPUS has a letter for each GPU, in bus order:
 * s  a small card whose memory is full     l  a large card     b  a B200
 * m  an A100 with MIG instances 0 and 2    x  one that this user may not open
 * A handle is 16 * (index + 1), plus 1 + a MIG instance's own index. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6 };
#define GPUS (getenv("FAKE_GPUS") ?: "")
#define INDEX(handle) ((int)(handle) / 16 - 1)
#define KIND(handle) GPUS[INDEX(handle)]
#define IS_MIG(handle) ((handle) % 16 != 0)

int nvmlInit(void) { return OK; }
int nvmlInitWithFlags(int flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "refused"; }
int nvmlDeviceGetCount_v2(int *count) { return *count = strlen(GPUS), OK; }

int nvmlSystemGetCudaDriverVersion(int *version) {
    return *version = atoi(getenv("FAKE_CUDA") ?: "13000"), OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    if (index >= strlen(GPUS)) return INVALID;
    return GPUS[index] == 'x' ? NO_PERMISSION : (*handle = 16 * (index + 1), OK);
}

int nvmlDeviceGetUUID(long handle, char *uuid, int size) {
    const char *prefix = IS_MIG(handle) ? "MIG" : "GPU";
    return snprintf(uuid, size, "%s-%02lxabcdef-0000-0000-0000-000000000000", prefix, handle), OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    return strlen(uuid) == 40 && sscanf(uuid + 4, "%2lx", handle) == 1 ? OK : NOT_FOUND;
}

int nvmlDeviceGetIndex(long handle, int *index) {
    return *index = IS_MIG(handle) ? handle % 16 - 1 : INDEX(handle), OK;
}

int nvmlDeviceGetName(long handle, char *name, int size) {
    return snprintf(name, size, "Card %c", KIND(handle)), OK;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = KIND(handle) == 's' ? 7 : KIND(handle) == 'b' ? 10 : 8;
    *minor = KIND(handle) == 's' ? 5 : KIND(handle) == 'l' ? 9 : 0;
    return OK;
}

int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *total_and_free) {
    if (KIND(handle) == 'm' && !IS_MIG(handle)) return NO_PERMISSION;
    total_and_free[0] = (IS_MIG(handle) ? 10ULL : KIND(handle) == 's' ? 8ULL : 24ULL) << 30;
    total_and_free[1] = KIND(handle) == 's' ? 100 : total_and_free[0] - (1 << 30);
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, int *count) {
    return KIND(handle) == 'm' ? (*count = 7, OK) : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, int index, long *instance) {
    return index == 0 || index == 2 ? (*instance = handle + 1 + index, OK) : NOT_FOUND;
}

int nvmlDeviceIsMigDeviceHandle(long handle, int *is_mig) { return *is_mig = IS_MIG(handle), OK; }

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long handle, long *parent) {
    return *parent = handle - handle % 16, OK;
}
