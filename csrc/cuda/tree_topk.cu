// A warp searches for one example. It sweeps a queue of nodes in shared memory, 32 at a time, and opens those
// over a bar that it lowers from sweep to sweep. So good classes come early, and bound the rest.
#include "common/topk.h"
#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

constexpr int kQueueSize = 1024, kSearchesPerBlock = 2;
constexpr int kBarDepth = 2;  // how far under the best waiting node the bar lies

template <class A>
struct WaitingNode {
  int64_t id;
  A score;
};

// All lanes call every method together. Fields are alike in all lanes, but for `highest_`.
template <class T>
class WarpSearch {
  using A = Acc<T>;

 public:
  __device__ WarpSearch(const TreeDescent& tree, const TopRequest& request, int64_t example)
      : tree_(tree),
        k_(request.k),
        excluded_(request.excluded),
        exclude_(request.exclude + example * request.exclude_stride),
        values_(static_cast<A*>(request.values) + example * request.k),
        classes_(request.classes + example * request.k),
        queue_(shared_memory<WaitingNode<A>>() + threadIdx.x / kWarp * kQueueSize),
        floor_(request.k ? -INFINITY : INFINITY) {}

  // False if the queue overflows, or after opening `budget` nodes.
  __device__ bool run(const Table& table, const A* x, int64_t budget) {
    fill_results(-INFINITY);
    reach(lane() == 0 ? tree_.root() : -1, 0);
    for (A bar = 0; head_ < tail_ && !is_spoiled_;) {
      const A wanted = warp_max(highest_) - kBarDepth;
      bar = wanted < bar ? wanted : bar;
      highest_ = -INFINITY;
      for (const int64_t end = tail_; head_ < end;) {
        if (budget < 0 || tail_ - head_ > kQueueSize - kWarp) return false;
        budget -= open_next(table, x, bar, end);
      }
    }
    if (is_spoiled_) fill_results(NAN);
    return true;
  }

 private:
  // Takes up to 32 nodes off the queue, and returns how many of them it opened.
  __device__ int open_next(const Table& table, const A* x, A bar, int64_t end) {
    __syncwarp();
    const bool has_node = head_ + lane() < end;
    const auto node = has_node ? queue_[(head_ + lane()) % kQueueSize] : WaitingNode<A>{-1, -INFINITY};
    __syncwarp();
    head_ = head_ + kWarp < end ? head_ + kWarp : end;
    const bool opens = node.score >= bar && node.score > floor_;
    reach(opens ? -1 : node.id, node.score);
    const int count = __popc(__ballot_sync(kAllLanes, opens));
    if (count == 0) return 0;
    A children[2];
    child_log_probs(lane_logit<T>(table, opens ? node.id : -1, x), node.score, children);
#pragma unroll
    for (int bit = 0; bit < 2; ++bit) reach(opens ? tree_.vertex_at(2 * node.id + bit) : -1, children[bit]);
    return count;
  }

  // Each lane brings a vertex, or -1. Classes compete for the results, and nodes join the queue.
  __device__ void reach(int64_t vertex, A score) {
    is_spoiled_ |= __ballot_sync(kAllLanes, vertex >= 0 && score != score) != 0;
    const int64_t id = tree_.class_of(vertex);
    const bool is_promising = vertex >= 0 && score > floor_, waits = is_promising && id < 0;
    const unsigned waiting = __ballot_sync(kAllLanes, waits);
    if (waits) {
      queue_[(tail_ + __popc(waiting & ((1u << lane()) - 1))) % kQueueSize] = {vertex, score};
      highest_ = score > highest_ ? score : highest_;
    }
    tail_ += __popc(waiting);
    const bool competes = is_promising && id >= 0 && !is_excluded(id);
    for (unsigned owners = __ballot_sync(kAllLanes, competes); owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      offer(__shfl_sync(kAllLanes, score, owner), __shfl_sync(kAllLanes, id, owner));
    }
  }

  // The first lane keeps the results in order.
  __device__ void offer(A value, int64_t id) {
    if (value <= floor_) return;
    if (lane() == 0) {
      int64_t place = k_ - 1;
      for (; place > 0 && values_[place - 1] < value; --place) {
        values_[place] = values_[place - 1];
        classes_[place] = classes_[place - 1];
      }
      values_[place] = value;
      classes_[place] = id;
      floor_ = values_[k_ - 1];
    }
    floor_ = __shfl_sync(kAllLanes, floor_, 0);
  }

  __device__ bool is_excluded(int64_t id) const {
    int64_t low = 0;
    for (int64_t high = excluded_; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (exclude_[middle] < id) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < excluded_ && exclude_[low] == id;
  }

  __device__ void fill_results(A value) {
    __syncwarp();
    for (int64_t i = lane(); i < k_; i += kWarp) {
      values_[i] = value;
      classes_[i] = -1;
    }
    __syncwarp();
  }

  const TreeDescent tree_;
  const int64_t k_, excluded_;
  const int64_t* const exclude_;
  A* const values_;
  int64_t* const classes_;
  WaitingNode<A>* const queue_;
  A floor_;                // what a score must exceed to matter
  A highest_ = -INFINITY;  // of the nodes that this lane has queued in this sweep
  int64_t head_ = 0, tail_ = 0;
  bool is_spoiled_ = false;
};

template <class T>
__global__ void tree_topk_kernel(Table table, TreeDescent tree, const Acc<T>* input, TopRequest request,
                                 bool* gave_up) {
  const int64_t n = global_warp();
  if (n >= request.examples) return;
  // Past this, a matrix product over all nodes is faster.
  const int64_t budget = tree.classes / 32 + 512;
  const bool is_done = WarpSearch<T>(tree, request, n).run(table, input + n * table.features, budget);
  if (lane() == 0) gave_up[n] = !is_done;
}

}  // namespace

void tree_topk(Table table, TreeDescent tree, const void* input, TopRequest request, bool* gave_up) {
  dispatch(table.dtype, [&]<class T>() {
    const Grid grid{.blocks = ceil_div(request.examples, kSearchesPerBlock),
                    .threads = kSearchesPerBlock * kWarp,
                    .shared_bytes = kSearchesPerBlock * kQueueSize * sizeof(WaitingNode<Acc<T>>)};
    launch(tree_topk_kernel<T>, grid, table, tree, static_cast<const Acc<T>*>(input), request, gave_up);
  });
}

}  // namespace torch_ops
