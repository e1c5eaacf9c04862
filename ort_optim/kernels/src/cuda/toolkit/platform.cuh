// All that the kernels take from the CUDA toolkit. tests/kernels/native/platform.cuh stands in for
// this file, so that the rest of their source also runs on a CPU.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <stdexcept>

// For a kernel that mostly waits on memory: few enough registers for five blocks a multiprocessor.
#if __CUDA_ARCH__ >= 800
#define ORT_OPTIM_MANY_WARPS __launch_bounds__(ort_optim::cuda::kBlock, 5)
#else
#define ORT_OPTIM_MANY_WARPS
#endif

namespace ort_optim::cuda {

constexpr bool kIsGpu = true;
constexpr int kBlock = 256;
// A larger task loops. Grids depend on the task alone, so sums repeat on every card.
constexpr int64_t kMostBlocks = 1 << 14;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, size_t rows, void* stream,
            Arguments... arguments) {
  const dim3 grid(static_cast<unsigned>(blocks), static_cast<unsigned>(rows));
  kernel<<<grid, kBlock, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

inline void clear(void* target, size_t bytes, void* stream) {
  check(cudaMemsetAsync(target, 0, bytes, static_cast<cudaStream_t>(stream)));
}

inline void copy(void* target, const void* source, size_t bytes, void* stream) {
  check(
      cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)));
}

// These two follow CUB: with null `scratch` they only set `bytes`.

template <class Key>
void stable_sort(void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys,
                 const uint32_t* values, uint32_t* sorted_values, int size, int bits,
                 void* stream) {
  check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                        size, 0, bits, static_cast<cudaStream_t>(stream)));
}

inline void running_sum(void* scratch, size_t& bytes, uint32_t* values, int size, void* stream) {
  check(cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, size,
                                      static_cast<cudaStream_t>(stream)));
}

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

__device__ __forceinline__ uint16_t float_to_half(float x) {
  return __half_as_ushort(__float2half_rn(x));
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace ort_optim::cuda
