#include "solder/kernels/views.h"

#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder {
namespace {

View transposed_view(const Signature& call, const View& from) {
  View view{.offset = from.offset};
  for (const int64_t axis : permutation(call.attributes, std::ssize(from.strides)))
    view.strides.push_back(from.strides[axis]);
  return view;
}

View sliced_view(const Signature& call, View view) {
  auto stride = view.strides.begin();
  for (const SliceRange& range : slice_ranges(call)) {
    view.offset += range.count > 0 ? range.start * *stride : 0;
    *stride++ *= range.count > 1 ? range.step : 1;
  }
  return view;
}

View expanded_view(const OpDef& def, const Signature& call, View view) {
  const Ints sizes = call[0].sizes();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) view.strides[axis] = 0;
  }
  view.strides.insert(view.strides.begin(), infer_call(def, call)[0].rank() - sizes.size(), 0);
  return view;
}

std::vector<View> split_views(const OpDef& def, const Signature& call, View view) {
  const int64_t axis = wrap_axis(call.attributes.as<attr::Axis>().axis, std::ssize(view.strides));
  std::vector<View> parts;
  for (const Type& part : infer_call(def, call)) {
    parts.push_back(view);
    view.offset += part.dim(axis).value() * view.strides[axis];
  }
  return parts;
}

}  // namespace

bool is_strided_view(const Node& node) {
  return node.is("Transpose") || node.is("Slice") || node.is("Split") || node.is("Expand");
}

std::vector<View> views_after(const OpDef& def, const Signature& call, const View& from) {
  if (def.name == "Split") return split_views(def, call, from);
  if (def.name == "Transpose") return {transposed_view(call, from)};
  return {def.name == "Slice" ? sliced_view(call, from) : expanded_view(def, call, from)};
}

// Each run of axes that lie end to end can be cut anew, but no new axis may span two runs.
std::optional<View> reshaped_view(const View& from, const Ints& before, const Ints& after) {
  View view{dense_strides(after), from.offset};
  if (element_count(after) <= 1) return view;
  Loops runs = Loops{before, {from.strides}}.merged();
  for (size_t axis = after.size(); axis-- > 0;) {
    if (after[axis] == 1) continue;
    if (runs.sizes.back() == 1) {
      runs.sizes.pop_back();
      runs.strides[0].pop_back();
    }
    if (runs.sizes.back() % after[axis] != 0) return std::nullopt;
    view.strides[axis] = runs.strides[0].back();
    runs.sizes.back() /= after[axis];
    runs.strides[0].back() *= after[axis];
  }
  return view;
}

}  // namespace solder
