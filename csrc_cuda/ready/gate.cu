// Holds a stream back until all the flags of a streamed input are set. As one thread, it takes no room from
// their producer.
#include "hopper/ready.cuh"

struct Gate {
  struct Arguments {
    const int* flags;
    u64 timeout_ns;  // for each flag
    u32 count;
  };

  static INLINE void run(const Arguments& arguments) {
    const Ready one_row_each = {arguments.flags, arguments.timeout_ns, 1, arguments.count};
    one_row_each.wait_for(0, arguments.count);
  }
};
