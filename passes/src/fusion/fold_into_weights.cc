// conv(pad(x), w)       -> conv(x, w), with those pads as its own
// layer(x, w, b)·s + t  -> layer(x, w·s, b·s + t), where s and t have one number for each channel
#include <algorithm>
#include <cmath>

#include "builtin.h"
#include "solder/ir/op_attributes.h"

namespace solder::passes {
namespace {

Rewrite absorb_padding(const Match& m) {
  const Node& conv = m.root();
  const std::optional<Ints> pads = m["pads"].type().ints();
  if (!pads || !m["w"].type().shape || (m["fill"] && m["fill"]->scalar() != 0.0)) return {};
  const int64_t rank = m["w"].rank();
  const int64_t spatial = rank - 2;
  const std::optional<Ints> axes = m["axes"] ? m["axes"].type().ints() : Ints();
  const std::string automatic = conv.attributes().as<attr::Sliding>().auto_pad;
  if (!axes || automatic.starts_with("SAME")) return {};

  Ints own(2 * static_cast<size_t>(spatial));
  if (automatic == "NOTSET") own = conv.attributes().get_or("pads", own);
  const size_t count = pads->size() / 2;
  for (size_t i = 0; i < pads->size(); ++i) {
    const int64_t axis =
        m["axes"] ? wrap_axis(axes->at(i % count), rank) : static_cast<int64_t>(i % count);
    if ((*pads)[i] == 0) continue;
    if ((*pads)[i] < 0 || axis < 2) return {};
    own.at((i < count ? 0 : spatial) + axis - 2) += (*pads)[i];
  }
  Attributes attributes = conv.attributes();
  attributes.set("auto_pad", "NOTSET");
  attributes.set("pads", own);
  return typed_as_root(m, emit("Conv", {m["x"], m["w"], m["b"]}, attributes));
}

/// A convolution or a product with constant weights, and the maps that it has taken on so far.
class WeightedLayer {
 public:
  explicit WeightedLayer(const Match& m)
      : node_(m.node("layer")), x_(m["x"]), w_(m["w"]), b_(m["b"]) {}

  bool can_change() const {
    // In 16 bits the new weights would be rounded again, and may overflow.
    const bool is_wide = w_->dtype() == DType::float32 || w_->dtype() == DType::float64;
    const bool is_grouped_across =
        node_.is("ConvTranspose") && attributes_.as<attr::Convolution>().group != 1;
    return is_wide && w_->constant() && (!b_ || b_->constant()) && !is_grouped_across &&
           node_.output()->type().shape;
  }

  /// Whether `c` is a finite constant that differs only from channel to channel.
  bool fits(Expr c) const {
    const Tensor* tensor = c->constant();
    const int64_t rank = node_.output()->type().rank();
    if (!tensor || c->dtype() != w_->dtype() || c.rank() > rank) return false;
    const int64_t axis = is_convolution() ? 1 - rank : -1;
    const bool is_along = -axis <= c.rank() && c.type().dim(axis) == tensor->size();
    if (tensor->size() != 1 && (!is_along || tensor->size() != channels_)) return false;
    for (int64_t i = 0; i < tensor->size(); ++i) {
      if (!std::isfinite(tensor->at(i))) return false;
    }
    return true;
  }

  bool is_alone_in_reading_its_weight() const {
    return w_->uses().size() == 1 &&
           !w_.builder().graph().header().shared_tensors.contains(w_->constant()->data());
  }

  /// `op` is Mul or Div.
  void scale(const char* op, Expr factor) {
    Ints along(w_.rank(), 1);
    along[weight_axis()] = -1;
    w_ = emit(op, {w_, reshape(factor, along)});
    if (b_) b_ = emit(op, {b_, reshape(factor, {-1})});
  }

  /// `op` is Add or Sub.
  void shift(const char* op, Expr term) {
    const double beta = node_.is("Gemm") ? attributes_.as<attr::Gemm>().beta : 1;
    if (beta != 1) attributes_.set("beta", 1.0);
    if (b_ && beta != 1) b_ = b_ * beta;
    if (!b_) b_ = w_.literal(Tensor(w_->dtype(), {channels_}));
    b_ = emit(op, {b_, reshape(term, {-1})});
  }

  Expr result() const { return emit(node_.op(), {x_, w_, b_}, attributes_); }

 private:
  bool is_convolution() const { return node_.def()->kind == OpKind::window; }
  size_t weight_axis() const {
    if (is_convolution()) return node_.is("ConvTranspose") ? 1 : 0;
    const bool is_transposed = node_.is("Gemm") ? attributes_.as<attr::Gemm>().trans_b
                                                : attributes_.as<attr::Linear>().transposed;
    return is_transposed ? 0 : 1;
  }

  const Node& node_;
  Expr x_, w_, b_;
  Attributes attributes_ = node_.attributes();
  int64_t channels_ = w_->constant() ? w_->constant()->sizes().at(weight_axis()) : 0;
};

bool has_zero(const Tensor& tensor) {
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (tensor.at(i) == 0) return true;
  }
  return false;
}

Rewrite absorb_maps(const Match& m) {
  WeightedLayer layer(m);
  if (!layer.can_change() || m["layer"]->uses().size() > 1) return {};
  for (const char* name : {"factor", "divisor", "addend", "subtrahend"}) {
    if (m[name] && !layer.fits(m[name])) return {};
  }
  if (m["divisor"] && has_zero(*m["divisor"]->constant())) return {};
  if ((m["factor"] || m["divisor"]) && !layer.is_alone_in_reading_its_weight())
    return decline("{} has other readers, so it would be stored twice", *m["w"].value());
  if (m["factor"]) layer.scale("Mul", m["factor"]);
  if (m["divisor"]) layer.scale("Div", m["divisor"]);
  if (m["addend"]) layer.shift("Add", m["addend"]);
  if (m["subtrahend"]) layer.shift("Sub", m["subtrahend"]);
  return layer.result();
}

Rewrite absorb_batch_norm(const Match& m) {
  WeightedLayer layer(m);
  if (!layer.can_change() || m["layer"].rank() != 2) return {};
  for (const char* name : {"scale", "shift", "mean", "variance"}) {
    if (!layer.fits(m[name])) return {};
  }
  if (!layer.is_alone_in_reading_its_weight())
    return decline("{} has other readers, so it would be stored twice", *m["w"].value());
  const Expr factor =
      m["scale"] /
      emit("Sqrt", {m["variance"] + m.root().attributes().as<attr::Epsilon>().epsilon});
  layer.scale("Mul", factor);
  layer.shift("Add", m["shift"] - m["mean"] * factor);
  return layer.result();
}

Pat either_layer(const char* first, const char* second) {
  const auto layer = [](const char* name) {
    return op(name, {var("x"), var("w"), maybe_var("b")}).with_any_attributes().as("layer");
  };
  return layer(first) || layer(second);
}

Pat scaled_or_shifted(const Pat& y) {
  const Pat scaled = y * var("factor") || y / var("divisor");
  return (scaled || y) + var("addend") || (scaled || y) - var("subtrahend") || scaled;
}

}  // namespace

Pass fold_into_convolution() {
  const Pat padded = op("Pad", {var("x"), var("pads"), maybe_var("fill"), maybe_var("axes")});
  return rule_pass(
      "fold_into_convolution", "Fold padding before a convolution, and scales and shifts after it",
      {{"padding", Conv(padded, var("w"), maybe_var("b")).with_any_attributes(), absorb_padding},
       {"convolution_maps", scaled_or_shifted(either_layer("Conv", "ConvTranspose")), absorb_maps}},
      cleaning_passes());
}

Pass fold_into_linear() {
  const Pat layer = either_layer("Linear", "Gemm");
  const Pat norm =
      op("BatchNormalization", {layer, var("scale"), var("shift"), var("mean"), var("variance")})
          .with_any("epsilon")
          .with_any("momentum");
  return rule_pass("fold_into_linear",
                   "Fold scales, shifts and a batch norm into the linear layer before them",
                   {{"linear_maps", scaled_or_shifted(layer), absorb_maps},
                    {"linear_batch_norm", norm, absorb_batch_norm}},
                   {"raise_linear"});
}

}  // namespace solder::passes
