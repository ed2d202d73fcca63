/* Stands in for libcuda.so.1. It runs no kernel: it keeps what each launch was given, for a test to read.
   It is freestanding, and its types are written from the driver API's documentation. */
typedef unsigned int u32;
typedef unsigned long long u64;

enum { kMaxLaunches = 8, kArgumentBytes = 4096, kInvalidContext = 201, kNotFound = 500 };
enum { kClusterAttribute = 4, kPdlAttribute = 6 };

struct Attribute { u32 id, padding, value[16]; };
struct Config { u32 grid[3], block[3], shared_bytes; u64 stream; struct Attribute* attributes; u32 count; };
struct Launch { u64 function, stream; u32 grid[3], block[3], cluster[3], shared_bytes, pdl, padding;
                unsigned char arguments[kArgumentBytes]; };

struct {
  u32 launches, cluster_status; /* what a launch with a cluster returns */
  u64 context, pushed, modules;
  u32 argument_bytes[256]; /* by function, set by the test */
  struct Launch launch[kMaxLaunches];
} record;

enum { kPrimary = 0x1000 };

static int version(int* found) { return *found = 13000, 0; }
static int device_get(int* device, int ordinal) { return *device = ordinal, 0; }
static int retain(u64* context, int device) { return *context = kPrimary + device, 0; }
static int get_current(u64* context) { return *context = record.context, 0; }
static int set_current(u64 context) { return record.context = context, 0; }
static int push(u64 context) { return record.pushed = record.context, set_current(context); }
static int pop(u64* context) { return *context = record.context, set_current(record.pushed); }
static int describe(int status, const char** text) { return *text = "a stand-in's error", 0; }
static int get_function(u64* function, u64 module, const char* name) { return *function = module, 0; }
static int get_attribute(int* value, int attribute, u64 function) { return *value = 0, 0; }
static int set_attribute(u64 function, int attribute, int value) { return 0; }

static int load(u64* module, const char* image) {
  if (record.context != kPrimary || image[1] != 'E') return kInvalidContext;
  return *module = ++record.modules, 0;
}

/* A descriptor here is the address, the sizes, the strides and the box, in that order. */
static int encode(u64* map, int type, u32 rank, u64 address, u64* sizes, u64* strides, u32* box) {
  map[0] = address;
  for (u32 i = 0; i < rank; ++i) map[1 + i] = sizes[i], map[4 + i] = i + 1 < rank ? strides[i] : 0, map[7 + i] = box[i];
  return 0;
}

int cuLaunchKernelEx(const struct Config* config, u64 function, unsigned char** parameters, void** extra) {
  struct Launch* to = &record.launch[record.launches % kMaxLaunches];
  if (record.context != kPrimary) return kInvalidContext;
  to->function = function, to->stream = config->stream, to->shared_bytes = config->shared_bytes, to->pdl = 0;
  for (int i = 0; i < 3; ++i) to->grid[i] = config->grid[i], to->block[i] = config->block[i], to->cluster[i] = 1;
  for (u32 a = 0; a < config->count; ++a) {
    const struct Attribute* attribute = config->attributes + a;
    if (attribute->id == kPdlAttribute) to->pdl = attribute->value[0];
    if (attribute->id != kClusterAttribute) continue;
    if (record.cluster_status) return record.cluster_status;
    for (int i = 0; i < 3; ++i) to->cluster[i] = attribute->value[i];
  }
  for (u32 i = 0; i < record.argument_bytes[function]; ++i) ((volatile unsigned char*)to->arguments)[i] = parameters[0][i];
  return ++record.launches, 0;
}

static int same(const char* left, const char* right) {
  while (*left && *left == *right) ++left, ++right;
  return *left == *right;
}

/* cuda-bindings finds every function through this one. */
int cuGetProcAddress_v2(const char* name, void** function, int cuda_version, u64 flags, int* status) {
  static const struct { const char* name; void* function; } known[] = {
      {"cuDriverGetVersion", version}, {"cuDeviceGet", device_get}, {"cuDevicePrimaryCtxRetain", retain},
      {"cuCtxGetCurrent", get_current}, {"cuCtxSetCurrent", set_current}, {"cuCtxPushCurrent", push},
      {"cuCtxPopCurrent", pop}, {"cuGetErrorString", describe}, {"cuModuleLoadData", load},
      {"cuModuleGetFunction", get_function}, {"cuFuncGetAttribute", get_attribute},
      {"cuFuncSetAttribute", set_attribute}, {"cuTensorMapEncodeTiled", encode}};
  *function = 0;
  for (u32 i = 0; i < sizeof known / sizeof *known; ++i)
    if (same(name, known[i].name)) *function = known[i].function;
  return *function ? 0 : kNotFound;
}
