// cuBLAS and cuDNN: the answers that torch's host code needs of them. building.py defines their other functions.

#include <cudnn.h>

#include "device.h"

using namespace standin;

struct cudnnContext {
  Stream stream = nullptr;
};

using Handle = cudnnHandle_t;  // cuBLAS's too
using Any = const void *;

extern "C" {

int standin_library_call(Handle handle, const char *name) { return launch(handle->stream, name, {1, 1, 1}, {1, 1, 1}); }

cudnnStatus_t cudnnCreate(Handle *handle) {
  if (refuse_in_capture("making a library's handle")) return CUDNN_STATUS_NOT_INITIALIZED;
  return *handle = new cudnnContext, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(Handle handle, Stream stream) { return handle->stream = stream, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnGetStream(Handle handle, Stream *stream) { return *stream = handle->stream, CUDNN_STATUS_SUCCESS; }
size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return explain(status); }
void cudnnGetLastErrorString(char *text, size_t) { *text = 0; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *value) {
  *value = part == MAJOR_VERSION ? CUDNN_MAJOR : part == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t *descriptor) {
  static char opaque;
  return *descriptor = cudnnBackendDescriptor_t(&opaque), CUDNN_STATUS_SUCCESS;
}

// Every graph has one engine, which has no notes, no knobs and no workspace.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t *count, void *values) {
  bool is_knob = name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
  if (count) *count = type == CUDNN_TYPE_INT64 || (type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !is_knob);
  if (type == CUDNN_TYPE_INT64 && values && room) *static_cast<int64_t *>(values) = 0;
  if (type == CUDNN_TYPE_INT32 && values && room) *static_cast<int32_t *>(values) = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    Handle, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t, size_t *bytes) {
  return *bytes = 0, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    Handle, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnActivationDescriptor_t, size_t *bytes) {
  return *bytes = 0, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle, cudnnBatchNormMode_t, cudnnBatchNormOps_t,
                                                                   cudnnActivationDescriptor_t,
                                                                   cudnnTensorDescriptor_t, size_t *bytes) {
  return *bytes = 0, CUDNN_STATUS_SUCCESS;
}

int cublasCreate_v2(Handle *handle) { return cudnnCreate(handle); }
int cublasSetStream_v2(Handle handle, Stream stream) { return cudnnSetStream(handle, stream); }
size_t cublasLtGetVersion() { return 130000; }

int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int *found) { return *found = 1, 0; }

int cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, size_t, Stream stream) {
  return launch(stream, "cublasLtMatmul", {1, 1, 1}, {1, 1, 1});
}

}  // extern "C"
