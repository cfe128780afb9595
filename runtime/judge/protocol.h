// What Solder and the process that runs ONNX Runtime for it say to each other.
//
//   solder-judge LIBRARY MEMORY SECONDS_TO_LOAD SECONDS_TO_RUN MODEL [LOCATION DATA_FILE]...
//
// Its standard input is a socket. It sends one reply once the library is loaded, with the version
// for a text; one once the model is; and one with the outputs for each list of inputs that it gets.
// Beyond those seconds of processor time, unless they are 0, SIGPROF ends it.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

namespace solder::judge {

struct Array {
  std::string name;
  int32_t dtype = 0;  ///< ONNX's number.
  std::vector<int64_t> sizes;
  std::string bytes;
};

enum class Status : uint8_t { done, failed, no_kernel, no_memory };

struct Reply {
  Status status = Status::done;
  std::string text;
  std::vector<Array> arrays;
};

/// The other process has gone.
struct HungUp {};

class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}

  template <class T>
  void send(const T& value) const {
    pass(const_cast<T&>(value),
         [&](char* bytes, size_t count) { return ::send(socket_, bytes, count, MSG_NOSIGNAL); });
  }
  template <class T>
  T receive() const {
    T value;
    pass(value, [&](char* bytes, size_t count) { return ::recv(socket_, bytes, count, 0); });
    return value;
  }

 private:
  /// Both directions take the fields in one order. Sending changes none of them.
  template <class T, class Move>
  static void pass(T& value, const Move& move) {
    if constexpr (std::is_scalar_v<T>) {
      pass_bytes(reinterpret_cast<char*>(&value), sizeof value, move);
    } else if constexpr (std::is_same_v<T, Array>) {
      pass_each(move, value.name, value.dtype, value.sizes, value.bytes);
    } else if constexpr (std::is_same_v<T, Reply>) {
      pass_each(move, value.status, value.text, value.arrays);
    } else {
      size_t count = value.size();
      pass(count, move);
      if (count != value.size()) value.resize(count);
      if constexpr (std::is_same_v<T, std::string>) {
        pass_bytes(value.data(), count, move);
      } else {
        for (auto& element : value) pass(element, move);
      }
    }
  }
  template <class Move, class... Fields>
  static void pass_each(const Move& move, Fields&... fields) {
    (pass(fields, move), ...);
  }
  template <class Move>
  static void pass_bytes(char* bytes, size_t count, const Move& move) {
    while (count > 0) {
      const ssize_t moved = TEMP_FAILURE_RETRY(move(bytes, count));
      if (moved <= 0) throw HungUp();
      bytes += moved;
      count -= moved;
    }
  }

  int socket_;
};

}  // namespace solder::judge
