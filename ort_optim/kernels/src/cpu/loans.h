// Arrays that Python lends to the next run of a `Step`, all in one call. Binding each to an input
// of the session would take longer than updating a small parameter.
#pragma once

#include <unordered_map>
#include <vector>

#include "../node.h"

namespace ort_optim::cpu {

// Read as a node's inputs are. No graph can name an address: it has only the ticket of a loan that
// its own thread has made, and which serves one run.
class Loan {
 public:
  static std::vector<Tensor>& offered(int64_t ticket) { return offers()[ticket]; }

  void take(int64_t ticket) {
    if (auto offer = offers().extract(ticket)) arrays_ = std::move(offer.mapped());
  }

  Tensor input(const char* role) {
    if (next_ == arrays_.size()) throw std::invalid_argument("a gradient has not been lent");
    arrays_[next_].role = role;
    return arrays_[next_++];
  }

 private:
  static std::unordered_map<int64_t, std::vector<Tensor>>& offers() {
    thread_local std::unordered_map<int64_t, std::vector<Tensor>> offers;
    return offers;
  }

  std::vector<Tensor> arrays_;
  size_t next_ = 0;
};

}  // namespace ort_optim::cpu
