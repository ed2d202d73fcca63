// The part of the HIP language that would come from ROCm's headers. It precedes every kernel, plugins' too.
#pragma once

#ifdef __HIP__  // for the host, simulator/builtins.h has its own
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#endif
#define __forceinline__ inline __attribute__((always_inline))

struct dim3 {
  unsigned x, y, z;
};

// Workgroups have one dimension, and grids up to three.
#define threadIdx (dim3{__builtin_amdgcn_workitem_id_x(), 0, 0})
#define blockDim (dim3{__builtin_amdgcn_workgroup_size_x(), 1, 1})
#define blockIdx                                                              \
  (dim3{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), \
        __builtin_amdgcn_workgroup_id_z()})
#define gridDim                                                                      \
  (dim3{__builtin_amdgcn_grid_size_x() / blockDim.x, __builtin_amdgcn_grid_size_y(), \
        __builtin_amdgcn_grid_size_z()})

__device__ __forceinline__ void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
