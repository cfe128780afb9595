#include "verification/onnxruntime.h"

#include <csignal>
#include <cstring>
#include <sstream>

#include "modules.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

constexpr const char* kLibraryVariable = "SOLDER_ONNXRUNTIME";

/// On inputs that are made up, a loop may never end.
int64_t seconds_for_loops(const Graph& graph) {
  constexpr int64_t kLeast = 3;
  constexpr int64_t kBytesPerSecond = 10 << 20;
  auto bytes = static_cast<int64_t>(graph.header().carried.size());
  for (const Value* source : graph.sources())
    bytes += source->stored() ? std::ssize(source->stored()->bytes()) : 0;
  for (const Node* node : graph.nodes()) bytes += std::ssize(node->spec().carried);
  return kLeast + bytes / kBytesPerSecond;
}

/// Leaves out "file.cc:12 void Class::function(Type&) condition was false.", wherever that is.
std::string without_source_places(const std::string& message) {
  std::vector<std::string> words;
  std::istringstream stream(message);
  for (std::string word; stream >> word;) words.push_back(word);
  std::string text = join(words, " ");
  for (const char* mark : {".cc:", ".h:", ".cpp:"}) {
    for (size_t at = text.find(mark); at != std::string::npos; at = text.find(mark)) {
      const size_t first = text.find_last_of(" :", at) + 1;
      size_t last = std::min(text.find(' ', at), text.size());
      for (const std::string_view end : {"&) ", "() ", ") const ", "] ", "was false."}) {
        if (const size_t found = text.rfind(end); found != std::string::npos && found >= last)
          last = found + end.size();
      }
      text.erase(first, last - first);
    }
  }
  constexpr size_t kLongest = 400;
  return text.substr(0, kLongest);
}

/// As of an opset or an IR version.
bool is_too_new(const std::string& message) {
  return message.find("under development") != std::string::npos ||
         message.find("Unsupported model IR version") != std::string::npos;
}

/// Elements that `Tensor` has no place for are compared as bytes.
Tensor tensor_of(judge::Array array) {
  const auto dtype = static_cast<DType>(array.dtype);
  if (bits(dtype) >= 8) return {dtype, std::move(array.sizes), std::move(array.bytes)};
  const Ints sizes = {std::ssize(array.bytes)};
  return {DType::uint8, sizes, std::move(array.bytes)};
}

}  // namespace

OnnxRuntime::OnnxRuntime(Examination file, const Graph& graph, int patience)
    : file_(std::move(file)),
      most_seconds_(file_.has_loop ? patience * seconds_for_loops(graph) : 0) {
  for (const auto& [input, output] : state_of(graph))
    next_of_state_.emplace_back(input->name(), graph.outputs()[output].name);
  start();
}

void OnnxRuntime::start() {
  const char* chosen = std::getenv(kLibraryVariable);
  std::vector<std::string> words = {
      beside_library("solder-judge"), chosen && *chosen ? chosen : "libonnxruntime.so.1",
      std::to_string(limits::memory() / 3), std::to_string(most_seconds_), file_.runnable.path()};
  for (const auto& [location, path] : file_.data) words.insert(words.end(), {location, path});
  child_.emplace(std::move(words));
  is_loaded_ = has_run_ = false;
}

const std::optional<Failure>& OnnxRuntime::refusal() {
  if (is_loaded_ || refusal_) return refusal_;
  judge::Reply greeting{judge::Status::failed, "its process ended at once"};
  try {
    greeting = judge::Channel(child_->socket()).receive<judge::Reply>();
  } catch (const judge::HungUp&) {
    child_->wait();
  }
  if (greeting.status != judge::Status::done) {
    throw DeviceFailure(
        str("cannot load ONNX Runtime, which verifies models ({}); install it, or name its library "
            "in {}",
            greeting.text, kLibraryVariable));
  }
  title_ = "ONNX Runtime " + greeting.text;
  refusal_ = failure_of([&] { await_reply(); });
  is_loaded_ = !refusal_;
  return refusal_;
}

void OnnxRuntime::rewind() {
  if (has_run_ && file_.draws_numbers && !refusal_) start();
}

Tensors OnnxRuntime::step(int step, const Tensors& inputs) {
  if (step == 0) {
    if (!refusal_ && !child_) start();
    state_ = inputs;
  }
  if (refusal()) {
    if (refusal_->is_beyond_reach) throw BeyondReach(refusal_->reason);
    throw Error(refusal_->reason);
  }
  has_run_ = true;
  std::vector<judge::Array> arrays;
  for (const auto& [name, tensor] : state_) {
    arrays.emplace_back(name, static_cast<int32_t>(tensor.dtype()), tensor.sizes(),
                        std::string(tensor.bytes()));
  }
  Tensors outputs = await_reply(&arrays);
  for (const auto& [input, output] : next_of_state_) {
    if (outputs.contains(output)) state_[input] = outputs.at(output);
  }
  return outputs;
}

Tensors OnnxRuntime::await_reply(const std::vector<judge::Array>* request) {
  judge::Reply reply;
  try {
    const judge::Channel channel(child_->socket());
    if (request) channel.send(*request);
    reply = channel.receive<judge::Reply>();
  } catch (const judge::HungUp&) {
    const int signal = child_->wait();
    child_.reset();
    if (signal == SIGPROF) {
      refusal_ = {str("{} ran a loop for more than {} s", title_, most_seconds_), true};
      throw BeyondReach(refusal_->reason);
    }
    if (signal == SIGKILL) throw BeyondReach(str("{} was killed, as for want of memory", title_));
    fail("{} crashed{}", title_, signal == 0 ? "" : str(" ({})", std::string(strsignal(signal))));
  }
  if (reply.status == judge::Status::no_memory)
    throw BeyondReach(str("{} needs more than a third of the memory", title_));
  if (reply.status != judge::Status::done) {
    const std::string text = str("{} says: {}", title_, without_source_places(reply.text));
    if (reply.status == judge::Status::no_kernel || is_too_new(reply.text)) throw BeyondReach(text);
    throw Error(text);
  }
  Tensors tensors;
  for (judge::Array& array : reply.arrays) {
    Tensor& tensor = tensors[array.name];
    tensor = tensor_of(std::move(array));
  }
  return tensors;
}

}  // namespace solder
