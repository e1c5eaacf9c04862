// One launch for the like work of many tensors: a row of the grid each.
#pragma once

#include <algorithm>
#include <vector>

#include "team.cuh"

namespace ort_optim {
namespace {

// A kernel's one argument, of up to 4 KiB. A capture keeps arguments, so nothing is uploaded.
template <class Item>
struct Several {
  static constexpr size_t kMost = 4000 / sizeof(Item);
  Item items[kMost];

  ORT_OPTIM_INLINE const Item& mine() const { return items[blockIdx.y]; }
};

template <class Item>
class Launches {
 public:
  using Kernel = void (*)(Several<Item>);

  void add(Kernel kernel, int64_t blocks, const Item& item) {
    const auto fits = [&](const Launch& own) {
      return own.kernel == kernel && own.blocks == blocks && own.count < Several<Item>::kMost;
    };
    auto launch = std::find_if(launches_.begin(), launches_.end(), fits);
    if (launch == launches_.end()) launch = launches_.insert(launch, {kernel, blocks, 0, {}});
    launch->several.items[launch->count++] = item;
  }

  void run(void* stream) const {
    for (const Launch& own : launches_) {
      cuda::launch(own.kernel, own.blocks, own.count, stream, own.several);
    }
  }

 private:
  struct Launch {
    Kernel kernel;
    int64_t blocks;
    size_t count;
    Several<Item> several;
  };
  std::vector<Launch> launches_;
};

}  // namespace
}  // namespace ort_optim
