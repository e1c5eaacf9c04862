// Stands in for the CUDA toolkit: a block's lanes are host threads, and blocks run in turn.
// This exercises indexing, segments and reductions. It says nothing of streams or speed.
#pragma once

#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

#define __global__
#define __grid_constant__
#define __shared__ static
#define ORT_OPTIM_MANY_WARPS

namespace ort_optim::cuda {
constexpr bool kIsGpu = false;
constexpr int kBlock = 64;
constexpr int64_t kMostBlocks = 3;  // So that small tasks loop.
}  // namespace ort_optim::cuda

struct Index {
  unsigned x, y;
};
inline thread_local Index threadIdx, blockIdx, gridDim;
inline std::barrier<> block_barrier(ort_optim::cuda::kBlock);

inline void __syncthreads() { block_barrier.arrive_and_wait(); }

inline void __syncwarp(unsigned mask) {
  static std::mutex mutex;
  static std::map<std::pair<unsigned, unsigned>, std::barrier<>> barriers;
  if (!(mask >> threadIdx.x % 32 & 1)) abort();
  std::unique_lock lock(mutex);
  auto& barrier = barriers.try_emplace({threadIdx.x / 32, mask}, std::popcount(mask)).first->second;
  lock.unlock();
  barrier.arrive_and_wait();
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  static T values[ort_optim::cuda::kBlock];
  if (!(mask >> (threadIdx.x ^ step) % 32 & 1)) abort();
  values[threadIdx.x] = value;
  __syncwarp(mask);
  value = values[threadIdx.x ^ step];
  __syncwarp(mask);
  return value;
}

inline void atomicAdd(uint32_t* target, uint32_t value) { std::atomic_ref(*target) += value; }

namespace ort_optim::cuda {

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, size_t rows, void*,
            Arguments... arguments) {
  std::vector<std::jthread> lanes;
  for (unsigned lane = 0; lane < kBlock; ++lane) {
    lanes.emplace_back([=] {
      threadIdx.x = lane;
      gridDim.x = blocks;
      for (size_t block = 0; block < blocks * rows; ++block) {
        blockIdx = {unsigned(block % blocks), unsigned(block / blocks)};
        kernel(arguments...);
        __syncthreads();
      }
    });
  }
}

inline void clear(void* target, size_t bytes, void*) { memset(target, 0, bytes); }
inline void copy(void* target, const void* source, size_t bytes, void*) {
  memcpy(target, source, bytes);
}
inline void prefetch_line(const void*) {}
inline float half_to_float(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline uint16_t float_to_half(float x) { return std::bit_cast<uint16_t>(static_cast<_Float16>(x)); }

template <class Key>
void stable_sort(void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys,
                 const uint32_t* values, uint32_t* sorted_values, int size, int bits, void*) {
  bytes = 1;
  if (!scratch) return;
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) { return keys[i] & mask; });
  for (int i = 0; i < size; ++i)
    sorted_keys[i] = keys[order[i]], sorted_values[i] = values[order[i]];
}

inline void running_sum(void* scratch, size_t& bytes, uint32_t* values, int size, void*) {
  bytes = 1;
  if (scratch) std::partial_sum(values, values + size, values);
}

}  // namespace ort_optim::cuda
