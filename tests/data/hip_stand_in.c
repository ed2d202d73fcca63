// Stands in for libamdhip64, with the prototypes of hip_runtime_api.h. It records its calls and runs nothing.
typedef int hipError_t;
enum { hipSuccess = 0, hipErrorInvalidValue = 1 };
#define HIP_LAUNCH_PARAM_BUFFER_POINTER ((void*)0x01)
#define HIP_LAUNCH_PARAM_BUFFER_SIZE ((void*)0x02)
#define HIP_LAUNCH_PARAM_END ((void*)0x03)

// Handles with their high bits set, so that one cut to 32 bits shows.
#define MODULE ((void*)0x7000000011)
#define FUNCTION ((void*)0x7000000022)

struct {
  unsigned long loads, launches, load_status, launch_status, last_error, sizes[7], stream, argument_bytes;
  char image[64], entry[64], arguments[4096];
} record;

// A later call that succeeds does not clear an error.
static hipError_t kept(hipError_t status) {
  if (status) record.last_error = status;
  return status;
}

hipError_t hipGetLastError(void) {
  const hipError_t error = record.last_error;
  record.last_error = hipSuccess;
  return error;
}

hipError_t hipModuleLoadData(void** module, const void* image) {
  __builtin_memcpy(record.image, image, sizeof record.image);
  record.loads++, *module = MODULE;
  return kept(record.load_status);
}

hipError_t hipModuleGetFunction(void** function, void* module, const char* kname) {
  __builtin_strncpy(record.entry, kname, sizeof record.entry);
  *function = FUNCTION;
  return module == MODULE ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipModuleLaunchKernel(void* f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                                 unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                                 unsigned sharedMemBytes, void* stream, void** kernelParams, void** extra) {
  if (f != FUNCTION || kernelParams || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END) {
    return hipErrorInvalidValue;
  }
  const unsigned sizes[] = {gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes};
  for (int i = 0; i < 7; ++i) record.sizes[i] = sizes[i];
  record.launches++, record.stream = (unsigned long)stream, record.argument_bytes = *(unsigned long*)extra[3];
  __builtin_memcpy(record.arguments, extra[1], record.argument_bytes);
  return kept(record.launch_status);
}

const char* hipGetErrorString(hipError_t error) {
  return error == 209 ? "no kernel image" : "invalid argument";
}
