#include "common/sampler.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

__global__ void draw_classes_kernel(SamplerTable sampler, DrawRequest request) {
  const int64_t i = global_thread();
  if (i >= request.count) return;
  const auto scales = sampler.scales();
  const int64_t id = sampler.settle(sampler.propose(scales, *request.seed, i), *request.seed, i);
  request.ids[i] = id;
  if (request.log_counts) request.log_counts[i] = float(sampler.log_prob(scales, id) + request.offset);
}

__global__ void class_log_probs_kernel(SamplerTable sampler, LogProbRequest request) {
  if (const int64_t i = global_thread(); i < request.count) request.answer(sampler, sampler.scales(), i);
}

}  // namespace

void draw_classes(SamplerTable sampler, DrawRequest request) {
  launch(draw_classes_kernel, thread_each(request.count), sampler, request);
}

void class_log_probs(SamplerTable sampler, LogProbRequest request) {
  launch(class_log_probs_kernel, thread_each(request.count), sampler, request);
}

}  // namespace torch_ops
