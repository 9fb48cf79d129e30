#include "vectors/simd.h"

#include "common/losses.h"
#include "cpu/parallel.h"

namespace torch_ops {

void reduce_losses(Dtype dtype, int64_t examples, Reduction reduction, const void* sample_weight,
                   void* losses, void* grad_losses, void* total) {
  dispatch_accumulator(dtype, [&]<class A>() {
    A* const loss = static_cast<A*>(losses);
    A* const grad_loss = static_cast<A*>(grad_losses);
    double sum = 0, counted = 0;
    for (int64_t n = 0; n < examples; ++n) {
      counted += grad_loss[n];
      if (sample_weight && grad_loss[n] != 0) {
        grad_loss[n] = static_cast<const A*>(sample_weight)[n];
        loss[n] *= grad_loss[n];
      }
      sum += loss[n];
    }
    if (reduction == Reduction::none) return;
    const double factor = reduction == Reduction::mean ? 1 / std::max(counted, 1.0) : 1;
    *static_cast<A*>(total) = sum * factor;
    simd::for_each_vector<A>(examples, [&](int64_t n, int lanes) SIMD_LAMBDA {
      simd::store(grad_loss + n, simd::load(grad_loss + n, lanes) * A(factor), lanes);
    });
  });
}

void scale_rows(Dtype dtype, Upstream upstream, int64_t features, const void* rows, void* scaled,
                void* scales) {
  dispatch(dtype, [&]<class T>() {
    using A = Acc<T>;
    parallel_for(upstream.examples, grain_for(features + 4), [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        const A scale = upstream.scale<A>(n);
        if (scales) static_cast<A*>(scales)[n] = scale;
        simd::for_each_vector<A>(features, [&](int64_t d, int lanes) SIMD_LAMBDA {
          const auto values = simd::load(static_cast<const A*>(rows) + n * features + d, lanes);
          simd::store(static_cast<T*>(scaled) + n * features + d,
                      scale == 0 ? simd::Vec<A>{} : scale * values, lanes);
        });
      }
    });
  });
}

}  // namespace torch_ops
