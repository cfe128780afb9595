#include "onnxruntime.h"

#include <csignal>
#include <cstring>
#include <sstream>

#include "modules.h"
#include "protocol.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

constexpr const char* kLibraryVariable = "SOLDER_ONNXRUNTIME";

/// Loading takes time quadratic in the nodes and exponential in the depth of subgraphs, and on
/// inputs that are made up a loop may never end.
int64_t seconds_for(const Examination& file) {
  constexpr int64_t kLeast = 3;
  constexpr int64_t kBytesPerSecond = 10 << 20;
  constexpr int64_t kNodesPerSecond = 250;
  constexpr int64_t kMostForNodes = 20;
  std::error_code none;
  uintmax_t bytes = std::filesystem::file_size(file.runnable.path(), none);
  for (const auto& [location, path] : file.data) bytes += std::filesystem::file_size(path, none);
  return kLeast + static_cast<int64_t>(bytes / kBytesPerSecond) +
         std::min<int64_t>(file.node_count / kNodesPerSecond, kMostForNodes);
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
    : file_(std::move(file)), most_seconds_(patience * seconds_for(file_)) {
  for (const auto& [input, output] : state_of(graph))
    next_of_state_.emplace_back(input->name(), graph.outputs()[output].name);
  start();
}

void OnnxRuntime::start() {
  const char* chosen = std::getenv(kLibraryVariable);
  std::vector<std::string> words = {beside_library("solder-judge"),
                                    chosen && *chosen ? chosen : "libonnxruntime.so.1",
                                    std::to_string(limits::memory() / 3),
                                    std::to_string(most_seconds_),
                                    std::to_string(file_.has_loop ? most_seconds_ : 0),
                                    file_.runnable.path()};
  for (const auto& [location, path] : file_.data) words.insert(words.end(), {location, path});
  child_.emplace(std::move(words));
  is_loaded_ = has_run_ = is_running_ = false;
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

void OnnxRuntime::prepare(const Tensors& inputs) {
  if (is_running_) failure_of([&] { await_reply(); });
  if (!child_ && !refusal_) start();
  state_ = inputs;
  if (!refusal()) request(state_);
}

Tensors OnnxRuntime::step(int step, const Tensors& inputs) {
  if (step > 0) {
    request(state_);
  } else if (!is_running_) {
    prepare(inputs);
  }
  if (refusal_ && refusal_->is_beyond_reach) throw BeyondReach(refusal_->reason);
  if (refusal_) throw Error(refusal_->reason);
  Tensors outputs = await_reply();
  for (const auto& [input, output] : next_of_state_) {
    if (outputs.contains(output)) state_[input] = outputs.at(output);
  }
  return outputs;
}

void OnnxRuntime::request(const Tensors& inputs) {
  has_run_ = is_running_ = true;
  std::vector<judge::Array> arrays;
  for (const auto& [name, tensor] : inputs) {
    arrays.emplace_back(name, static_cast<int32_t>(tensor.dtype()), tensor.sizes(),
                        std::string(tensor.bytes()));
  }
  try {
    judge::Channel(child_->socket()).send(arrays);
  } catch (const judge::HungUp&) {
    return;  // Waiting for the reply tells why.
  }
}

Tensors OnnxRuntime::await_reply() {
  is_running_ = false;
  judge::Reply reply;
  try {
    reply = judge::Channel(child_->socket()).receive<judge::Reply>();
  } catch (const judge::HungUp&) {
    const int signal = child_->wait();
    child_.reset();
    if (signal == SIGPROF) {
      refusal_ = {str("{} took more than {} s", title_, most_seconds_), true};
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
