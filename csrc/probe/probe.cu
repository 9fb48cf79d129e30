// A library of one empty kernel, built as the real one is. If the driver or the GPU cannot run what this nvcc
// makes, that shows here, before any kernel is registered with PyTorch.
#include <cuda_runtime.h>

namespace {

__global__ void empty_kernel() {}

// On a stream of its own, so that it waits for no other work.
cudaError_t launch_on(int device) {
  cudaStream_t stream;
  if (const cudaError_t status = cudaSetDevice(device)) return status;
  if (const cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) return status;
  empty_kernel<<<1, 1, 0, stream>>>();
  cudaError_t status = cudaGetLastError();
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  return status;
}

}  // namespace

// Null if the kernel ran, and otherwise CUDA's message.
extern "C" __attribute__((visibility("default"))) const char* torch_ops_probe(int device) {
  cudaStreamCaptureMode mode =
      cudaStreamCaptureModeRelaxed;  // The first call may come during a graph's capture.
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = launch_on(device);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
