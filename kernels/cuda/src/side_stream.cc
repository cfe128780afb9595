#include "side_stream.h"

namespace solder::cuda {
namespace {

Owned<cudaEvent_t> untimed_event() {
  return make_owned("cudaEventCreateWithFlags", cudaEventDestroy, cudaEventCreateWithFlags,
                    cudaEventDisableTiming);
}

void record_event(const Owned<cudaEvent_t>& event, cudaStream_t stream) {
  check(cudaEventRecordWithFlags(event.get(), stream, cudaEventRecordDefault),
        "cudaEventRecordWithFlags");
}

void wait_for_event(cudaStream_t stream, const Owned<cudaEvent_t>& event) {
  check(cudaStreamWaitEvent(stream, event.get(), cudaEventWaitDefault), "cudaStreamWaitEvent");
}

}  // namespace

SideStream::SideStream(cudaStream_t main)
    : main_(main),
      side_(make_owned("cudaStreamCreateWithFlags", cudaStreamDestroy, cudaStreamCreateWithFlags,
                       cudaStreamNonBlocking)),
      fork_(untimed_event()) {}

Link::Transfer SideStream::beside(std::function<void(cudaStream_t)> work) {
  const auto own = std::make_shared<Work>(untimed_event());
  const auto start = [this, own, work = std::move(work)] {
    record_event(fork_, main_);
    wait_for_event(side_.get(), fork_);
    work(side_.get());
    record_event(own->done, side_.get());
    own->number = ++started_;
    last_ = own;
  };
  return {start, [this, own] { await(*own); }};
}

void SideStream::join() {
  if (last_) await(*last_);
}

// An event of an earlier capture cannot be waited for, but that capture's end has done so.
void SideStream::await(const Work& work) {
  if (work.number <= awaited_) return;
  wait_for_event(main_, work.done);
  awaited_ = work.number;
}

}  // namespace solder::cuda
