#include "common/sampler.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

__global__ void draw_classes_kernel(SamplerTable sampler, const int64_t* seed, int64_t count, int64_t* ids) {
  if (const int64_t i = global_thread(); i < count) ids[i] = sampler.draw(sampler.scales(), *seed, i);
}

__global__ void class_log_probs_kernel(SamplerTable sampler, LogProbRequest request) {
  if (const int64_t i = global_thread(); i < request.count) request.answer(sampler, sampler.scales(), i);
}

}  // namespace

void draw_classes(SamplerTable sampler, const int64_t* seed, int64_t count, int64_t* ids) {
  launch(draw_classes_kernel, thread_each(count), sampler, seed, count, ids);
}

void class_log_probs(SamplerTable sampler, LogProbRequest request) {
  launch(class_log_probs_kernel, thread_each(request.count), sampler, request);
}

}  // namespace torch_ops
