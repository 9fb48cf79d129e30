// The k best classes seen so far for one example.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/topk.h"

namespace torch_ops {

template <class A>
class BestClasses {
 public:
  void start(const TopRequest& request, int64_t example) {
    request_ = &request;
    example_ = example;
    floor_ = request.k ? -INFINITY : INFINITY;
    is_spoiled_ = false;
    heap_.clear();
  }

  // What a value must exceed to get in.
  A floor() const { return floor_; }

  void offer(A value, int64_t id) {
    if (value > floor_) admit(value, id);
    is_spoiled_ |= value != value;
  }

  void merge(const BestClasses& other) {
    for (const Entry& entry : other.heap_) offer(entry.value, entry.id);
    is_spoiled_ |= other.is_spoiled_;
  }

  void finish() {
    if (is_spoiled_) heap_.clear();
    std::sort(heap_.begin(), heap_.end(), is_better);
    for (int64_t i = 0; i < request_->k; ++i) {
      const Entry entry = i < int64_t(heap_.size()) ? heap_[i] : Entry{is_spoiled_ ? NAN : -INFINITY, -1};
      static_cast<A*>(request_->values)[example_ * request_->k + i] = entry.value;
      request_->classes[example_ * request_->k + i] = entry.id;
    }
  }

 private:
  struct Entry {
    A value;
    int64_t id;
  };
  static constexpr auto is_better = [](const Entry& a, const Entry& b) { return a.value > b.value; };

  void admit(A value, int64_t id) {
    const int64_t row = request_->exclude_rows ? request_->exclude_rows[example_] : example_;
    const int64_t* excluded = request_->exclude + row * request_->exclude_stride;
    if (std::binary_search(excluded, excluded + request_->excluded, id)) return;
    if (int64_t(heap_.size()) == request_->k) {
      std::pop_heap(heap_.begin(), heap_.end(), is_better);
      heap_.pop_back();
    }
    heap_.push_back({value, id});
    std::push_heap(heap_.begin(), heap_.end(), is_better);
    if (int64_t(heap_.size()) == request_->k) floor_ = heap_.front().value;
  }

  const TopRequest* request_;
  int64_t example_;
  A floor_;
  bool is_spoiled_;
  std::vector<Entry> heap_;  // the worst on top
};

}  // namespace torch_ops
