// One launch checks the lists and searches them. A block serves 32 lists and a run of rows: a lane owns one
// list, so reads and writes are coalesced, and keeps it in its own bank of shared memory.
#include "common/batch_bucketize.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

constexpr int kWarps = kBlock / kWarp;
constexpr int64_t kSharedBytes = 47 << 10;

__device__ int64_t checked_length(const BoundaryLists& lists, int64_t f) {
  const int64_t length = f < lists.count ? lists.lengths[f] : 0;
  check_value(length >= 0 && length <= INT32_MAX, "lengths must be in [0, 2**31)");
  return length;
}

// Where this lane's list begins, in a warp that serves the lists from `first` on.
__device__ int64_t checked_start(const BoundaryLists& lists, int64_t first) {
  int64_t earlier = 0;
  for (int64_t f = lane(); f < first; f += kWarp) earlier += checked_length(lists, f);
  const int64_t f = first + lane(), length = checked_length(lists, f);
  int64_t end = length;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t before = __shfl_sync(kAllLanes, end, (lane() + kWarp - distance) % kWarp);
    if (lane() >= distance) end += before;
  }
  end += warp_sum(earlier);
  check_value(f + 1 < lists.count ? end <= lists.total : end == lists.total,
              "lengths must add up to the number of boundaries");
  return end - length;
}

// A list of more than `capacity` boundaries is searched where it lies.
template <class K, class B>
__global__ void batch_bucketize_kernel(Features features, BoundaryLists lists, bool check_order,
                                       int64_t block_rows, int capacity, int64_t* starts, int32_t* buckets) {
  // Real keys are converted once. Integer ones cannot stand for every real boundary.
  using Cached = std::conditional_t<std::is_integral_v<K>, B, K>;
  const int64_t across = ceil_div(lists.count, kWarp), first = blockIdx.x % across * kWarp;
  const int64_t f = first + lane(), first_row = blockIdx.x / across * block_rows;
  const int warp = threadIdx.x / kWarp;
  int64_t* lane_start = shared_memory<int64_t>() + lane();
  Cached* cache = reinterpret_cast<Cached*>(shared_memory<int64_t>() + kWarp) + lane();  // (capacity, 32)
  if (warp == 0) *lane_start = checked_start(lists, first);
  __syncthreads();

  const B* list = static_cast<const B*>(lists.boundaries) + *lane_start;
  const int32_t length = checked_length(lists, f);
  const bool is_cached = length <= capacity;
  for (int i = warp; is_cached && i < length; i += kWarps) cache[i * kWarp] = as_key<Cached>(list[i]);
  __syncthreads();
  if (f >= lists.count) return;

  const int64_t column = lists.indices[f];
  check_id("indices", column, features.columns);
  if (first_row == 0) {
    if (starts && warp == 0) starts[f] = *lane_start;
    for (int64_t i = warp; check_order && i < length; i += kWarps) {
      check_value(list[i ? i - 1 : 0] <= list[i], "boundaries must be sorted and free of NaN");
    }
  }
  // Several loads are in flight before the first search begins.
  constexpr int kBatch = 4;
  const int64_t end = std::min(first_row + block_rows, features.rows);
  for (int64_t row = first_row + warp * kBatch; row < end; row += kWarps * kBatch) {
    K values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = row + i < end ? features.at<K>(row + i, column) : K(0);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (row + i >= end) break;
      buckets[(row + i) * lists.count + f] =
          is_cached ? Bisection<K, Cached, kWarp>{values[i], cache, length}.finish()
                    : Bisection<K, B>{values[i], list, length}.finish();
    }
  }
}

}  // namespace

void batch_bucketize(Features features, BoundaryLists lists, bool check_order, int64_t* starts,
                     int32_t* buckets) {
  check_value(lists.count > 0 || lists.total == 0, "lengths must add up to the number of boundaries");
  if (lists.count == 0) return;
  dispatch_keys(features, lists, [&]<class K, class B>() {
    // The lengths are on the device, so the cache is sized from their mean.
    constexpr int64_t kLevelBytes = kWarp * sizeof(std::conditional_t<std::is_integral_v<K>, B, K>);
    const int64_t mean = ceil_div(lists.total, lists.count), across = ceil_div(lists.count, kWarp);
    const int64_t wanted = std::min(std::max<int64_t>(mean + mean / 4, 64), kSharedBytes / kLevelBytes);
    const int capacity = mean <= wanted && mean <= 4 * features.rows ? wanted : 0;
    // Enough rows to repay filling the cache, and enough blocks to fill the device.
    const int64_t block_rows = std::max<int64_t>({64, capacity, features.rows * across / 2048});
    const int64_t down = std::max<int64_t>(ceil_div(features.rows, block_rows), 1);
    launch(batch_bucketize_kernel<K, B>,
           {down * across, kBlock, kWarp * sizeof(int64_t) + capacity * kLevelBytes}, features, lists,
           check_order, block_rows, capacity, starts, buckets);
  });
}

}  // namespace torch_ops
