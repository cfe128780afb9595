// Files that people take for an ONNX model or its data.
#include <algorithm>
#include <span>

#include "solder/ir/error.h"
#include "solder/ir/file.h"
#include "solder/ir/text.h"

namespace solder {
namespace {

/// Those that an ONNX model may have, and those that it may not.
constexpr const char* kModelExtensions[] = {".bin", ".dat", ".onnx", ".onnxtxt",
                                            ".pb",  ".raw", ".txt"};
constexpr const char* kOtherExtensions[] = {
    ".7z",      ".arrow",     ".bmp",      ".bz2",   ".ckpt",    ".csv",     ".engine",
    ".feather", ".gguf",      ".gz",       ".h5",    ".hdf5",    ".html",    ".jpeg",
    ".jpg",     ".json",      ".jsonl",    ".keras", ".mat",     ".mlmodel", ".mlpackage",
    ".npy",     ".npz",       ".onnxjson", ".ort",   ".parquet", ".pbtxt",   ".pickle",
    ".pkl",     ".png",       ".prototxt", ".pt",    ".pt2",     ".pth",     ".safetensors",
    ".tar",     ".textproto", ".tflite",   ".tgz",   ".tif",     ".tiff",    ".tsv",
    ".txtpb",   ".wav",       ".xlsx",     ".xml",   ".xz",      ".yaml",    ".yml",
    ".zip"};

bool has_any_extension(const std::filesystem::path& path, std::span<const char* const> extensions) {
  return std::ranges::any_of(extensions, [&](const char* one) { return has_extension(path, one); });
}

void refuse_text(std::string_view head) {
  if (head.starts_with("version https://git-lfs"))
    fail("it is a Git LFS pointer, not the file itself; run `git lfs pull`");
  std::string start(
      head.substr(std::min(head.find_first_not_of("\xef\xbb\xbf \t\r\n"), head.size())));
  std::ranges::transform(start, start.begin(), [](char c) { return static_cast<char>(c | 0x20); });
  for (const char* tag : {"<!doctype", "<!--", "<html", "<head", "<body", "<?xml"}) {
    if (start.starts_with(tag))
      fail("it is a web page in HTML or XML, as a failed download leaves; download the raw file");
  }
  if (start.starts_with("{\"") && start.find("\":") != std::string::npos)
    fail("it is JSON: a configuration, or the error message of a failed download");
}

}  // namespace

void refuse_lookalikes(std::string_view head) {
  using namespace std::string_view_literals;
  head = head.substr(0, kHeadBytes);
  if (is_text(head)) return refuse_text(head);
  const auto has = [&](std::string_view part) { return head.find(part) != std::string_view::npos; };
  if ((head.starts_with("PK\x03\x04") && (has("/data.pkl") || has("/data/"))) ||
      head.starts_with("\x80\x02\x8a\x0a\x6c\xfc\x9c"))
    fail("it is a PyTorch checkpoint; export the model with torch.onnx.export");
  if (head.size() > 10 && head.substr(4).starts_with("\0\0\0\0{\""sv))
    fail("it is a safetensors checkpoint, which holds weights and no graph; export it to ONNX");
  if (head.size() > 2 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5)
    fail("it is a Python pickle, which Solder never runs; save it as ONNX, or with numpy.savez");
  if (head.starts_with("GGUF")) fail("it is a GGUF model; export the original to ONNX");
  if (head.starts_with("\x89HDF")) fail("it is an HDF5 file, as Keras writes; export it to ONNX");
  if (head.starts_with("\x1f\x8b")) fail("it is compressed with gzip; unpack it first");
}

bool names_a_format(const std::filesystem::path& path) {
  return has_any_extension(path, kModelExtensions) || has_any_extension(path, kOtherExtensions);
}

void refuse_misleading_model_name(const std::filesystem::path& path) {
  if (has_any_extension(path, kOtherExtensions))
    fail("cannot write {}: a model is ONNX, not {}; name it .onnx, or .onnxtxt for text",
         path.string(), path.extension().string());
}

}  // namespace solder
