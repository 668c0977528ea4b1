// Streams, events and graphs: when work runs, and what a capture forbids.
//
// Work runs at once, unless its stream is stalled by `torch.cuda._sleep`. Then it runs as late as CUDA allows, when
// something waits for it, so a missing wait shows as a wrong value every time.

#include <cuda_runtime_api.h>

#include <deque>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "device.h"

using namespace standin;

struct CUgraph_st {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  Stream origin;
  std::vector<Step> steps;
  std::set<Stream> unjoined;  // other streams, with captured work that the origin hasn't waited for
  bool is_ruined = false;
};

struct CUgraphExec_st {
  std::shared_ptr<const std::vector<Step>> steps;
};

struct CUstream_st {
  cudaGraph_t capture = nullptr;
  std::deque<Work> backlog;
  size_t done = 0;  // the entries that have left the backlog
  size_t end() const { return done + backlog.size(); }
};

struct CUevent_st {
  Stream stream = nullptr;
  size_t position = 0;
  unsigned long long capture = 0;
};

namespace standin {

// torch calls CUDA while the process exits, so nothing here is ever destroyed.
std::recursive_mutex &mutex = *new std::recursive_mutex;
bool has_numbers = false;
void (*isolated)(const Work &) = [](const Work &work) { work(); };
thread_local int open_ops = 0, uncomputed = 0;

}  // namespace standin

namespace {

auto &streams = *new std::vector<Stream>{new CUstream_st};  // the first is the default stream
auto &pending_fault = *new std::string;
unsigned long long captures_begun = 0;
void (*listener)(const char *kind, const char *name, size_t bytes, bool is_replayed) = nullptr;

thread_local int last_status = cudaSuccess;
thread_local char last_reason[1024];
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local cudaGraph_t own_capture = nullptr;

Stream resolve(Stream stream) { return reinterpret_cast<uintptr_t>(stream) <= 2 ? streams[0] : stream; }

void note(const Step &step, bool is_replayed = false) {
  if (listener && step.kind) listener(step.kind, step.name, step.bytes, is_replayed);
}

int ruin(cudaGraph_t capture, int status, const std::string &why) {
  capture->is_ruined = true;
  return refuse(status, why);
}

int forbid(cudaGraph_t capture, const std::string &call) {
  return ruin(capture, cudaErrorStreamCaptureUnsupported, call + ": operation not permitted when stream is capturing");
}

int refuse_ruined() {
  return refuse(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture");
}

// Work may need Python's lock, so it never runs under ours.
void drain(Stream stream, size_t position) {
  for (;;) {
    Work work;
    {
      Lock lock(mutex);
      if (stream->done >= position) return;
      work = std::move(stream->backlog.front());
      stream->backlog.pop_front();
      stream->done++;
    }
    if (work) isolated(work);
  }
}

int report_fault() {
  Lock lock(mutex);
  if (pending_fault.empty()) return cudaSuccess;
  return refuse(cudaErrorAssert, "device-side assert triggered: " + std::exchange(pending_fault, ""));
}

bool is_pending(cudaEvent_t event) { return event->stream && event->stream->done < event->position; }

}  // namespace

int standin::refuse(int status, const std::string &why) {
  last_reason[why.copy(last_reason, sizeof last_reason - 1)] = 0;
  return last_status = status;
}

const char *standin::explain(int status) { return status && *last_reason ? last_reason : "no reason was given"; }

void standin::fault(const std::string &why) {
  Lock lock(mutex);
  if (pending_fault.empty()) pending_fault = why;
}

// For the calls that CUDA forbids on any stream, in the capturing thread or, in the global mode, in every thread.
int standin::refuse_in_capture(const char *call) {
  Lock lock(mutex);
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  if (own_capture && own_capture->mode != cudaStreamCaptureModeRelaxed) return forbid(own_capture, call);
  for (Stream stream : streams)
    if (stream->capture && stream->capture->mode == cudaStreamCaptureModeGlobal && thread_mode == stream->capture->mode)
      return forbid(stream->capture, call);
  return cudaSuccess;
}

bool standin::is_capturing(Stream stream) {
  Lock lock(mutex);
  return resolve(stream)->capture;
}

void standin::stall(Stream stream) {
  Lock lock(mutex);
  if (!is_capturing(stream)) resolve(stream)->backlog.emplace_back();
}

int standin::submit(Stream stream, Step step) {
  bool is_queued;
  {
    Lock lock(mutex);
    stream = resolve(stream);
    if (cudaGraph_t capture = stream->capture) {
      if (capture->is_ruined) return refuse_ruined();
      if (stream != capture->origin) capture->unjoined.insert(stream);
      capture->steps.push_back(std::move(step));
      return cudaSuccess;
    }
    if ((is_queued = !stream->backlog.empty())) stream->backlog.push_back(step.work);
  }
  note(step);
  if (!is_queued && step.work) isolated(step.work);
  return cudaSuccess;
}

int standin::synchronize(Stream stream) {
  size_t end;
  {
    Lock lock(mutex);
    stream = resolve(stream);
    if (stream->capture) return forbid(stream->capture, "cudaStreamSynchronize");
    end = stream->end();
  }
  if (int status = refuse_in_capture("cudaStreamSynchronize")) return status;
  note({"wait", "stream"});
  drain(stream, end);
  return report_fault();
}

int standin::synchronize_device() {
  std::vector<CUevent_st> ends;
  {
    Lock lock(mutex);
    for (Stream stream : streams) {
      if (stream->capture) return forbid(stream->capture, "cudaDeviceSynchronize");
      ends.push_back({stream, stream->end()});
    }
  }
  note({"wait", "device"});
  for (auto &end : ends) drain(end.stream, end.position);
  return report_fault();
}

extern "C" {

void standin_listen(decltype(listener) function) { listener = function; }

cudaError_t cudaGetLastError() { return cudaError_t(std::exchange(last_status, cudaSuccess)); }
cudaError_t cudaPeekAtLastError() { return cudaError_t(last_status); }
cudaError_t cudaDeviceSynchronize() { return cudaError_t(synchronize_device()); }
cudaError_t cudaStreamSynchronize(Stream stream) { return cudaError_t(synchronize(stream)); }

cudaError_t cudaStreamCreateWithPriority(Stream *stream, unsigned, int) {
  Lock lock(mutex);
  streams.push_back(*stream = new CUstream_st);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(Stream *stream, unsigned) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamCreate(Stream *stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamGetPriority(Stream, int *priority) { return *priority = 0, cudaSuccess; }

cudaError_t cudaStreamQuery(Stream stream) {
  Lock lock(mutex);
  stream = resolve(stream);
  if (stream->capture) return cudaError_t(forbid(stream->capture, "cudaStreamQuery"));
  return stream->backlog.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(Stream stream, cudaEvent_t event, unsigned) {
  Lock lock(mutex);
  stream = resolve(stream);
  cudaGraph_t recorded_in = event->capture ? event->stream->capture : nullptr;
  if (recorded_in && recorded_in->id == event->capture && (!stream->capture || stream->capture == recorded_in)) {
    stream->capture = recorded_in;
    recorded_in->unjoined.erase(event->stream);
  } else if (stream->capture && event->stream) {
    return cudaError_t(
        ruin(stream->capture, cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work"));
  } else if (is_pending(event)) {
    stream->backlog.push_back([mark = *event] { drain(mark.stream, mark.position); });
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, Stream stream) {
  Lock lock(mutex);
  stream = resolve(stream);
  *event = {stream, stream->end(), stream->capture ? stream->capture->id : 0};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, Stream stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock(mutex);
  if (int status = refuse_in_capture("cudaEventQuery")) return cudaError_t(status);
  return is_pending(event) ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (int status = refuse_in_capture("cudaEventSynchronize")) return cudaError_t(status);
  note({"wait", "event"});
  if (event->stream) drain(event->stream, event->position);
  return cudaError_t(report_fault());
}

// Nothing takes time here, so every interval is a millisecond.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) {
  return *milliseconds = 1, cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(Stream stream, cudaStreamCaptureMode mode) {
  Lock lock(mutex);
  if (resolve(stream) == streams[0] || stream->capture)
    return cudaError_t(refuse(cudaErrorStreamCaptureUnsupported, "this stream can't begin a capture"));
  stream->capture = own_capture = new CUgraph_st{++captures_begun, mode, stream};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(Stream stream, cudaGraph_t *graph) {
  Lock lock(mutex);
  cudaGraph_t capture = resolve(stream)->capture;
  if (!capture || capture->origin != stream)
    return cudaError_t(refuse(cudaErrorStreamCaptureUnmatched, "the capture was not begun in this stream"));
  for (Stream each : streams)
    if (each->capture == capture) each->capture = nullptr;
  own_capture = *graph = nullptr;
  if (capture->is_ruined) return cudaError_t(refuse_ruined());
  if (!capture->unjoined.empty())
    return cudaError_t(refuse(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work"));
  *graph = capture;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(Stream stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  Lock lock(mutex);
  cudaGraph_t capture = resolve(stream)->capture;
  *status = !capture             ? cudaStreamCaptureStatusNone
            : capture->is_ruined ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  if (id && capture) *id = capture->id;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(Stream stream, cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
  return *count = graph->steps.size(), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
  *executable = new CUgraphExec_st{std::make_shared<const std::vector<Step>>(graph->steps)};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaError_t(refuse_in_capture("cudaGraphExecDestroy"));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, Stream stream) {
  if (is_capturing(stream)) return cudaError_t(forbid(stream->capture, "cudaGraphLaunch"));
  Work replay = [steps = executable->steps] {
    for (const Step &step : *steps)
      if (step.work) step.work();
  };
  submit(stream, {"graph", "", 0, has_numbers ? replay : nullptr});
  if (listener)
    for (const Step &step : *executable->steps) note(step, true);
  return cudaSuccess;
}

}  // extern "C"
