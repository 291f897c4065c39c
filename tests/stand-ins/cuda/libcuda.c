// A stand-in for the NVIDIA driver's library, written from the reference of the CUDA driver API.
//
// STAND_IN_CUDA is the driver's version, as 12040. STAND_IN_GPUS has the compute capability of each of the machine's
// GPUs, as "86,70". The UUID of GPU n is 16 bytes of n, plus 16 for each node before this one. STAND_IN_SEES, if set,
// takes the place of CUDA_VISIBLE_DEVICES, as on a machine that gives a job the wrong GPUs.
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, MISMATCH = 803 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MOST = 16 };

static int capabilities[MOST], visible[MOST], count, current = -1;

int cuInit(unsigned flags) {
  if (!getenv("STAND_IN_CUDA")) return MISMATCH;
  int installed = 0;
  for (char *gpu = strtok(strdup(getenv("STAND_IN_GPUS")), ","); gpu; gpu = strtok(NULL, ","))
    capabilities[installed++] = atoi(gpu);
  const char *names = getenv("STAND_IN_SEES") ? getenv("STAND_IN_SEES") : getenv("CUDA_VISIBLE_DEVICES");
  count = 0;
  for (char *name = strtok(strdup(names ? names : "0,1,2,3"), ","); name; name = strtok(NULL, ",")) {
    int index = strncmp(name, "GPU-", 4) ? atoi(name) : name[5] - '0';
    if (index < 0 || index >= installed) break;
    visible[count++] = index;
  }
  return flags ? INVALID_VALUE : count ? SUCCESS : NO_DEVICE;
}

int cuGetErrorName(int error, const char **name) {
  *name = error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : error == MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
  return *name ? SUCCESS : INVALID_VALUE;
}

int cuDriverGetVersion(int *version) {
  *version = atoi(getenv("STAND_IN_CUDA"));
  return SUCCESS;
}

int cuDeviceGetCount(int *answer) {
  *answer = count;
  return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return ordinal < count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int capability = capabilities[visible[device]];
  *value = attribute == CAPABILITY_MAJOR ? capability / 10 : capability % 10;
  return attribute == CAPABILITY_MAJOR || attribute == CAPABILITY_MINOR ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
  memset(uuid, visible[device] + MOST * atoi(getenv("TAOD_NODE_RANK")), 16);
  return SUCCESS;
}

// A context here is its device's number, plus one.
int cuCtxSetCurrent(long context) {
  current = (int)context - 1;
  return current < count ? SUCCESS : INVALID_CONTEXT;
}

int cuCtxGetDevice(int *device) {
  *device = current;
  return current < 0 ? INVALID_CONTEXT : SUCCESS;
}
