// Streams, events and graphs. Work on a second stream is as awkward as it may be: it takes its
// memory as early as its event allows, and ends only when the first stream waits for it.
#include <algorithm>
#include <chrono>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "emulator.h"

using solder::emulator::Step;
using Steps = std::list<Step>;

// NOLINTBEGIN(readability-identifier-naming): the header names these types and functions.
struct CUstream_st {
  std::deque<Step> queued;

  std::optional<Steps> captured;
  uint64_t capture = 0;  // Which one it is in, or was in last.
  bool capture_is_invalid = false;

  // While it has joined another's capture.
  CUstream_st* origin = nullptr;
  Steps::iterator fork;       // Among the origin's steps.
  std::vector<Step> endings;  // Of all its work in that capture.
  size_t awaited = 0;
};
struct CUevent_st {
  bool is_timed = true;
  std::optional<std::chrono::steady_clock::time_point> reached;

  // Where it was captured: a mark among a stream's steps, or so many of a second stream's endings.
  CUstream_st* stream = nullptr;
  uint64_t capture = 0;
  Steps::iterator mark;
  size_t endings = 0;
};
struct CUgraph_st {
  Steps steps;
};
struct CUgraphExec_st {
  std::shared_ptr<const Steps> steps;
};
// NOLINTEND(readability-identifier-naming)

namespace solder::emulator {
namespace {

std::set<cudaStream_t> streams;
uint64_t captures = 0;

CUstream_st& stream_at(cudaStream_t stream) {
  require(stream != nullptr, cudaErrorNotSupported, "the default stream is not emulated");
  require(streams.contains(stream), cudaErrorInvalidResourceHandle, "that is not a stream");
  return *stream;
}

void add_step(cudaStream_t stream, Step step) {
  CUstream_st& s = stream_at(stream);
  require(!s.capture_is_invalid, cudaErrorStreamCaptureInvalidated, "the capture is invalid");
  require(!s.origin, cudaErrorNotSupported, "only transfers are emulated on a second stream");
  s.captured ? s.captured->push_back(std::move(step)) : s.queued.push_back(std::move(step));
}

/// Returns whether all is done. After a refusal, the rest is dropped.
bool advance(CUstream_st& stream) {
  if (stream.queued.empty()) return true;
  std::deque<Step> queued = std::exchange(stream.queued, {});
  memory::with_access([&] {
    while (!queued.empty() && queued.front()()) queued.pop_front();
  });
  stream.queued = std::move(queued);
  return stream.queued.empty();
}

void wait_in_capture(CUstream_st& waiter, const CUevent_st& event) {
  CUstream_st& source = *event.stream;
  if (source.captured) {
    require(!waiter.captured, cudaErrorNotSupported, "only a second stream may wait for the first");
    waiter.origin = &source;
    waiter.capture = source.capture;
    waiter.fork = event.mark;
    return;
  }
  require(source.origin == &waiter, cudaErrorStreamCaptureMerge, "that is another capture's event");
  for (; source.awaited < event.endings; ++source.awaited)
    waiter.captured->push_back(source.endings[source.awaited]);
}

/// Returns whether the first stream has waited for all that the others did.
bool release_second_streams(const CUstream_st& origin) {
  bool are_joined = true;
  for (cudaStream_t stream : streams) {
    if (stream->origin != &origin) continue;
    are_joined &= std::exchange(stream->awaited, 0) == std::exchange(stream->endings, {}).size();
    stream->origin = nullptr;
  }
  return are_joined;
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  add_step(stream, [work = std::move(work)] {
    work();
    return true;
  });
}

void enqueue_transfer(cudaStream_t stream, const std::function<void()>& begin, Step end) {
  CUstream_st& s = stream_at(stream);
  require(s.origin || s.captured || !is_capturing(), cudaErrorStreamCaptureIsolation,
          "that stream is not in the capture");
  if (!s.origin) {
    enqueue(stream, begin);
    return add_step(stream, std::move(end));
  }
  s.origin->captured->insert(s.fork, [begin] {
    begin();
    return true;
  });
  s.endings.push_back(std::move(end));
}

bool is_capturing() {
  return std::ranges::any_of(streams, [](cudaStream_t s) { return s->captured.has_value(); });
}

void forbid_during_capture() {
  if (!is_capturing()) return;
  for (cudaStream_t stream : streams) stream->capture_is_invalid = stream->captured.has_value();
  throw Refusal{cudaErrorStreamCaptureUnsupported, "not permitted while a stream is capturing"};
}

void drop_queued_work() {
  for (cudaStream_t stream : streams) stream->queued.clear();
}

}  // namespace solder::emulator

using namespace solder::emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return call(__func__, [&] { streams.insert(*stream = new CUstream_st); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] {
    const std::unique_ptr<CUstream_st> owner(&stream_at(stream));
    streams.erase(stream);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call(__func__, [&] {
    forbid_during_capture();
    require(advance(stream_at(stream)), cudaErrorNotReady, "the stream is busy");
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call(__func__, [&] {
    forbid_during_capture();
    while (!advance(stream_at(stream))) {
    }
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call(__func__, [&] {
    require(is_capturing(), cudaErrorNotSupported, "only a capture's streams wait for each other");
    require(event->capture == captures, cudaErrorStreamCaptureIsolation,
            "the event was not recorded in this capture");
    wait_in_capture(stream_at(stream), *event);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(__func__, [&] { *event = new CUevent_st{(flags & cudaEventDisableTiming) == 0}; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { delete event; });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return call(__func__, [&] {
    const bool is_external = flags == cudaEventRecordExternal;
    require(is_capturing() || !is_external, cudaErrorIllegalState,
            "an external event needs a capture");
    CUstream_st& s = stream_at(stream);
    if (is_external || (!s.captured && !s.origin))
      return enqueue(stream, [event] { event->reached = std::chrono::steady_clock::now(); });
    // Any other that is captured only orders the graph's nodes.
    event->stream = stream;
    event->capture = s.capture;
    event->endings = s.endings.size();
    if (s.captured) event->mark = s.captured->insert(s.captured->end(), [] { return true; });
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call(__func__, [&] {
    require(start->is_timed && end->is_timed, cudaErrorInvalidResourceHandle, "it is not timed");
    require(start->reached && end->reached, cudaErrorNotReady, "an event has not been reached");
    *milliseconds =
        std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return call(__func__, [&] {
    require(!stream_at(stream).captured, cudaErrorIllegalState, "the stream is capturing already");
    stream->captured.emplace();
    stream->capture = ++captures;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call(__func__, [&] {
    *graph = nullptr;
    std::optional<Steps> steps = std::exchange(stream_at(stream).captured, std::nullopt);
    require(steps.has_value(), cudaErrorIllegalState, "the stream is not capturing");
    const bool is_joined = release_second_streams(*stream);
    require(!std::exchange(stream->capture_is_invalid, false), cudaErrorStreamCaptureInvalidated,
            "the capture is invalid");
    require(is_joined, cudaErrorStreamCaptureUnjoined, "a second stream has not been waited for");
    *graph = new CUgraph_st{std::move(*steps)};
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call(__func__, [&] { delete graph; });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return call(__func__, [&] {
    require(graph != nullptr, cudaErrorInvalidValue, "there is no graph");
    *executable = new CUgraphExec_st{std::make_shared<Steps>(graph->steps)};
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call(__func__, [&] { delete executable; });
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo* /*outcome*/) {
  return call(__func__, [&] {
    require(graph->steps.size() == executable->steps->size(), cudaErrorGraphExecUpdateFailure,
            "the graphs have different nodes");
    executable->steps = std::make_shared<Steps>(graph->steps);
  });
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call(__func__, [&] {
    forbid_during_capture();
    add_step(stream, [all = executable->steps, next = executable->steps->begin()]() mutable {
      while (next != all->end() && (*next)()) ++next;
      return next == all->end();
    });
  });
}
