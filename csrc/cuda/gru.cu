#include "common/gru.h"
#include "cuda/launch.cuh"

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED
#endif

namespace torch_ops::gru {
namespace {

template <class T>
struct OneUnit {
  using Value = T;
  int64_t index;

  HOST_DEVICE T load(const T* values) const { return values[index]; }
  HOST_DEVICE void store(T* values, T x) const { values[index] = x; }
};

// A thread per sequence and unit.
template <Phase P, class AnyPass, class T>
__global__ void phase_kernel(AnyPass pass, int64_t t, int64_t sequences, T* workspaces) {
  const int64_t size = pass.cell.size, j = global_thread() / size;
  if (j >= sequences) return;
  pass.template apply<P>(pass.site(t, j, workspaces + j * kSlots * size, size),
                         OneUnit<T>{global_thread() % size});
}

// A thread per element of the padded batch.
template <class T>
__global__ void move_rows_kernel(Move move, Steps steps, int64_t width, T* padded, Strides strides, T* rows) {
  const int64_t column = global_thread() % width, line = global_thread() / width;
  const int64_t t = line / steps.sequences, j = line % steps.sequences;
  if (t >= steps.count) return;
  const int64_t place = strides.offset(steps, t, j) + column, row = (steps.start(t) + j) * width + column;
  if (j >= steps.active(t)) {
    if (move != Move::unpad) padded[place] = T(0.0f);
  } else if (move == Move::unpad) {
    rows[row] = padded[place];
  } else if (move == Move::pad) {
    padded[place] = rows[row];
  }
}

__device__ __forceinline__ void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.L1 [%0];" ::"l"(address));
#endif
}

// One thread's share of the recurrent weights, which stays in its registers: for one block and unit, the
// column that makes that unit on the way forward, or the row that it feeds on the way back.
template <class T, int Pitch>
struct WeightsOfUnit {
  T values[Pitch];

  __device__ __forceinline__ WeightsOfUnit(const Pass<T>& pass, int block, int unit, bool is_forward) {
    const Layout layout = pass.cell.weight_block(block);
    const T* weight = static_cast<const T*>(pass.weight) + layout.offset;
    const int64_t along = is_forward ? layout.row_stride : layout.column_stride;
    const int64_t across = is_forward ? layout.column_stride : layout.row_stride;
    UNROLLED for (int i = 0; i < Pitch; ++i) {
      const bool exists = unit < pass.cell.size && i < pass.cell.size;
      values[i] = exists ? weight[unit * across + i * along] : 0;
    }
  }

  // All lanes read the same address of `slot` at a time, which shared memory serves at once.
  __device__ __forceinline__ T dot(const T* slot) const {
    T sums[4] = {};
    UNROLLED for (int i = 0; i < Pitch; ++i) sums[i % 4] += values[i] * slot[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// Backward adds three products into the state's gradient, and two of them wait in slots of their own.
constexpr int kSharedSlots = kSlots + 2;

// A block takes a sequence through all its steps, with a thread for each of 3 x Pitch weight columns and the
// workspace in shared memory. The threads of gate block 0 also run the phases.
template <class AnyPass, int Pitch>
__global__ void __launch_bounds__(3 * Pitch) whole_pass_kernel(AnyPass pass) {
  using T = typename AnyPass::Value;
  const Steps& steps = pass.steps;
  const int block = threadIdx.x / Pitch, unit = threadIdx.x % Pitch;
  const int64_t size = pass.cell.size, j = blockIdx.x;
  const bool exists = unit < size, runs_phases = exists && block == 0, after = pass.cell.resets_after();
  const WeightsOfUnit<T, Pitch> weights(pass, block, unit, AnyPass::kIsForward);
  const OneUnit<T> units{unit};
  T* const workspace = shared_memory<T>();
  const auto slot = [&](int index) { return workspace + index * Pitch; };

  // Units past H stay zero, so the products may run over all of Pitch.
  for (int i = threadIdx.x; i < kSharedSlots * Pitch; i += 3 * Pitch) workspace[i] = 0;
  __syncthreads();
  if (runs_phases) pass.template apply<Phase::begin>(pass.site(0, j, workspace, Pitch), units);

  for (int64_t step = 0; step < steps.count; ++step) {
    const int64_t t = steps.time(AnyPass::kIsForward ? step : steps.count - 1 - step);
    if (j >= steps.active(t)) continue;
    const Site<T> at = pass.site(t, j, workspace, Pitch);
    const int64_t next_t = AnyPass::kIsForward != steps.reverse ? t + 1 : t - 1;
    const bool has_next = exists && next_t >= 0 && next_t < steps.count && j < steps.active(next_t);
    const Site<T> next = pass.site(has_next ? next_t : t, j, workspace, Pitch);

    if constexpr (AnyPass::kIsForward) {
      if (has_next) prefetch(pass.projected_block(next, block) + unit);
      if (runs_phases) pass.template apply<Phase::restart>(at, units);
      __syncthreads();
      if (exists && (after || block < 2)) slot(block)[unit] = weights.dot(slot(kStateSlot));
      __syncthreads();
      if (runs_phases) pass.template apply<Phase::gates>(at, units);
      if (!after) {
        __syncthreads();
        if (exists && block == 2) slot(2)[unit] = weights.dot(slot(kCarriedSlot));
        __syncthreads();
      }
      if (runs_phases) pass.template apply<Phase::update>(at, units);
    } else {
      if (has_next) {
        prefetch(pass.saved.gates + (3 * next.row + block) * size + unit);
        if (block < 2) prefetch((block ? pass.saved.carried : pass.saved.previous) + next.row * size + unit);
        if (block == 2 && pass.grad_output) prefetch(pass.grad_output + next.output + unit);
      }
      if (runs_phases) pass.template apply<Phase::update>(at, units);
      if (!after) {
        __syncthreads();
        if (exists && block == 2) slot(kCarriedSlot)[unit] = weights.dot(slot(2));
        __syncthreads();
      }
      if (runs_phases) pass.template apply<Phase::gates>(at, units);
      __syncthreads();
      const T product = after || block < 2 ? weights.dot(slot(block)) : 0;
      if (block > 0) slot(kSlots + block - 1)[unit] = product;
      __syncthreads();
      if (runs_phases) {
        slot(kStateSlot)[unit] += product + slot(kSlots)[unit] + slot(kSlots + 1)[unit];
        pass.template apply<Phase::restart>(at, units);
      }
    }
  }
  if (runs_phases) pass.template apply<Phase::end>(pass.site(0, j, workspace, Pitch), units);
}

// The blocks run in waves, as many at a time as the registers hold, while the loop of launches takes a time
// for each step that hardly depends on N. The costs are estimates, in steps of this kernel, of about 1 us.
bool whole_pass_is_faster(const Steps& steps, int64_t rows, int threads, int weight_registers) {
  constexpr int kRegistersPerMultiprocessor = 1 << 16, kOtherRegisters = 40;
  constexpr int64_t kLoadingWeights = 8, kStepOfLaunches = 12;
  const int64_t at_once = multiprocessor_count() *
                          (kRegistersPerMultiprocessor / (threads * (weight_registers + kOtherRegisters)));
  return (rows + kLoadingWeights * steps.sequences) / at_once <= kStepOfLaunches * steps.count;
}

template <int Pitch, class AnyPass>
bool try_pitch(const AnyPass& pass, int64_t rows) {
  using T = typename AnyPass::Value;
  constexpr int kThreads = 3 * Pitch, kWeightRegisters = Pitch * sizeof(T) / 4;
  if constexpr (kWeightRegisters <= 128) {  // of the 168 that each of 384 threads can have
    if (pass.cell.size <= Pitch && whole_pass_is_faster(pass.steps, rows, kThreads, kWeightRegisters)) {
      launch(whole_pass_kernel<AnyPass, Pitch>,
             {pass.steps.sequences, kThreads, kSharedSlots * Pitch * sizeof(T)}, pass);
      return true;
    }
  }
  return false;
}

// Ids that travel as a kernel's argument, which may take 4 KB.
struct Parcel {
  static constexpr int kCapacity = 500;
  int64_t ids[kCapacity];
};

__global__ void unpack_parcel_kernel(const Parcel parcel, int64_t count, int64_t* target) {
  if (global_thread() < count) target[global_thread()] = parcel.ids[global_thread()];
}

}  // namespace

template <class AnyPass>
bool try_whole_pass(const AnyPass& pass, int64_t rows) {
  if (pass.operands != kAccumulator<typename AnyPass::Value>) return false;
  return try_pitch<32>(pass, rows) || try_pitch<64>(pass, rows) || try_pitch<128>(pass, rows);
}

template <class AnyPass>
void run_phase(const AnyPass& pass, Phase phase, int64_t t, int64_t sequences,
               typename AnyPass::Value* workspaces) {
  dispatch_phase(phase, [&]<Phase P>() {
    launch(phase_kernel<P, AnyPass, typename AnyPass::Value>, thread_each(sequences * pass.cell.size), pass,
           t, sequences, workspaces);
  });
}

bool try_sum_rows(Operand, int64_t, int64_t, void*) { return false; }

// Up to this size the weights stay on chip instead.
bool prefers_half_products(Dtype half, bool, int64_t size, int64_t, int64_t) {
  return size > 128 && product_dtype(half) == half;
}

// A copy from pageable memory cannot be captured, and a captured one from pinned memory reads it at each
// replay.
void copy_from_host(const int64_t* ids, int64_t count, int64_t* on_device) {
  for (int64_t first = 0; first < count; first += Parcel::kCapacity) {
    const int64_t size = std::min<int64_t>(count - first, int64_t{Parcel::kCapacity});
    Parcel parcel{};
    std::copy_n(ids + first, size, parcel.ids);
    launch(unpack_parcel_kernel, thread_each(size), parcel, size, on_device + first);
  }
}

void move_rows(Move move, Dtype dtype, const Steps& steps, int64_t width, void* padded, Strides strides,
               void* rows) {
  dispatch(dtype, [&]<class T>() {
    launch(move_rows_kernel<T>, thread_each(steps.count * steps.sequences * width), move, steps, width,
           static_cast<T*>(padded), strides, static_cast<T*>(rows));
  });
}

TORCH_OPS_GRU_LAUNCHERS(float)
TORCH_OPS_GRU_LAUNCHERS(double)

}  // namespace torch_ops::gru
