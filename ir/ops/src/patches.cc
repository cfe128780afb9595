// Col2Im and MaxUnpool, which put the elements of patches back into an image.
#include "patches.h"

#include <algorithm>

namespace solder::ops {
namespace {

/// `least` is also what an absent list holds.
Ints list_for_axes(const Attributes& attributes, const char* name, int64_t count, int64_t least) {
  const auto is_fit = [&](int64_t entry) { return entry >= least && entry <= INT32_MAX; };
  Ints list = attributes.get_or(name, Ints(count, least));
  if (std::ssize(list) != count || !std::ranges::all_of(list, is_fit))
    fail("'{}' is {}, where {} numbers from {} up are needed", name, list_text(list), count, least);
  return list;
}

int64_t spatial_axes(Expr sizes) {
  const int64_t count = sizes.type().dim(0).value();
  if (sizes.rank() != 1 || count < 1 || count > Type::kMaxContents)
    fail("{} does not list the sizes of an image", sizes.type());
  return count;
}

Ints both_pads(const Ints& pads) {
  Ints sums(pads.size() / 2);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] = pads[i] + pads[i + sums.size()];
  return sums;
}

/// The coordinate along one axis of each element of an array of those sizes.
Expr coordinates_in(Expr sizes, int64_t axis) {
  const Expr along = positions(reshape(slice(sizes, 0, axis, axis + 1), {}));
  return flat(emit("Expand", {along_axis(along, axis, spatial_axes(sizes)), sizes}));
}

Exprs decompose_columns_to_image(const Call& c) {
  const Expr x = widened(c.x[0]), image = c.x[1];
  if (x.rank() != 3) fail("its columns are {}, where 3 axes are needed", x.type());
  const Patches patches(c.attributes, image, c.x[2]);
  // What lies in the padding goes to one further pixel.
  const Expr pixels = product_of(image);
  Expr pixel = image.scalar(0), is_inside = x.literal(Tensor::scalar(DType::boolean, 1));
  for (int64_t i = 0; i < patches.axes(); ++i) {
    const Expr size = slice(image, 0, i, i + 1), place = patches.places(i);
    pixel = pixel * size + place;
    is_inside = both(is_inside, is_within(place, size));
  }
  const Expr planes = concat({sizes_of(x, 0, 1), sizes_of(x, 1, 2) / product_of(c.x[2])});
  const Expr targets = flat(where(is_inside, pixel, pixels));
  const Expr terms = with_shape(x, {planes, shape_of(targets)});
  const Expr sums = emit("ScatterElements",
                         {emit("Expand", {x.scalar(0), concat({planes, pixels + 1})}),
                          emit("Expand", {targets, shape_of(terms)}), terms},
                         {{"axis", 2}, {"reduction", "add"}});
  return {cast(with_shape(slice(sums, 2, 0, -1), {planes, image}), c.x[0]->dtype())};
}

Exprs decompose_max_unpool(const Call& c) {
  const Expr x = c.x[0];
  const int64_t axes = x.rank() - 2;
  if (axes < 1) fail("{} has no spatial axis", x.type());
  const auto list = [&](const char* name) {
    return x.ints(list_for_axes(c.attributes, name, axes, 1));
  };
  const Expr pads = x.ints(both_pads(list_for_axes(c.attributes, "pads", 2 * axes, 0)));
  const Expr image = (sizes_of(x, 2, x.rank()) - 1) * list("strides") + list("kernel_shape") - pads;
  const Expr zeros =
      emit("Expand", {x.scalar(0), c.x[2] ? c.x[2] : concat({sizes_of(x, 0, 2), image})});
  return {reshape_like(emit("ScatterElements", {flat(zeros), flat(c.x[1]), flat(x)}), zeros)};
}

}  // namespace

Patches::Patches(const Attributes& attributes, Expr image, Expr kernel)
    : strides_(list_for_axes(attributes, "strides", spatial_axes(image), 1)),
      dilations_(list_for_axes(attributes, "dilations", axes(), 1)),
      pads_(list_for_axes(attributes, "pads", 2 * axes(), 0)),
      kernel_(kernel) {
  if (spatial_axes(kernel) != axes()) fail("its kernel and its image differ in rank");
  const Expr reach = (kernel - 1) * image.ints(dilations_) + 1;
  counts_ =
      (image + image.ints(both_pads(pads_)) - reach + image.ints(strides_)) / image.ints(strides_);
}

Expr Patches::places(int64_t axis) const {
  const auto entry = [&](const Ints& list) { return static_cast<double>(list[axis]); };
  return unsqueeze(coordinates_in(kernel_, axis) * entry(dilations_) - entry(pads_), {1}) +
         coordinates_in(counts_, axis) * entry(strides_);
}

Expr product_of(Expr sizes) {
  Expr all = slice(sizes, 0, 0, 1);
  for (int64_t i = 1; i < spatial_axes(sizes); ++i) all = all * slice(sizes, 0, i, i + 1);
  return all;
}

void register_patches(Registry& registry) {
  register_composite(registry, {.name = "Col2Im",
                                .since = 18,
                                .inputs = {"x", "image", "kernel"},
                                .decompose = decompose_columns_to_image,
                                .static_inputs = {1, 2}});
  register_composite(registry, {.name = "MaxUnpool",
                                .inputs = {"x", "indices", "shape?"},
                                .decompose = decompose_max_unpool,
                                .static_inputs = {2}});
}

}  // namespace solder::ops
