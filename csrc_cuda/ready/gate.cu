// Holds a stream back until all the flags of a streamed input are set. As one thread, it takes no room from
// their producer.
#include "schedule/streamed.cuh"

struct Gate {
  struct Arguments {
    const int* flags;
    u64 timeout_ns;  // for each flag
    u32 count;
  };

  static INLINE void run(const Arguments& arguments) {
    for (u32 i = 0; i < arguments.count; ++i) wait_for_flag(arguments.flags + i, arguments.timeout_ns);
  }
};
