// Convolutions, transposed ones, and their gradients. Each is one or two calls of cuDNN.
#include "convolution/engines.h"
#include "generated_pass.h"
#include "solder/ir/channels.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"

namespace solder::cuda {
namespace {

struct Buffers {
  std::array<In, 3> parties;
  In bias, residual;

  In& operator[](Party party) { return parties[static_cast<size_t>(party)]; }
};

class Convolver {
 public:
  Convolver(const Gpu& gpu, Engines& engines, KernelContext& context, Convolution shape)
      : gpu_(gpu),
        engines_(engines),
        context_(context),
        node_(context.node()),
        call_{.shape = std::move(shape), .dtype = context.input_type(0).dtype},
        input_(node_.def()->going_forward().name == "ConvTranspose" ? Party::narrow : Party::wide),
        output_(input_ == Party::wide ? Party::narrow : Party::wide) {}

  Kernel forward() {
    call_.adds_bias = node_.input(2) != nullptr;
    call_.adds_residual = node_.input(3) != nullptr;
    if (!takes_epilogue()) return {};
    Buffers x{.bias = context_.optional_input<float>(2),
              .residual = context_.optional_input<float>(3)};
    x[input_] = context_.input<float>(0);
    x[Party::weights] = context_.input<float>(1);
    return solve(output_, x, context_.output<float>());
  }

  Kernel backward() {
    if (node_.output(2)) return {};
    const size_t first = first_input(node_);
    std::vector<Kernel> calls;
    for (const auto& [slot, result, other] :
         {std::tuple(size_t{0}, input_, Party::weights), {1, Party::weights, input_}}) {
      if (!node_.output(slot)) continue;
      Buffers x;
      x[output_] = context_.input<float>(0);
      x[other] = context_.input<float>(first + 1 - slot);
      calls.push_back(solve(result, x, context_.output<float>(slot)));
    }
    return in_sequence(std::move(calls));
  }

 private:
  /// The engines that need no compiling join a bias, and with that a residual and a ReLU.
  bool takes_epilogue() {
    const bool has_terms = !call_.shape.is_empty() || element_count(context_.output_sizes()) == 0;
    if (!node_.is("FusedConvolution"))
      return !call_.adds_bias || (output_ == Party::narrow && has_terms);
    const Activation::Kind activation = activation_in(context_.attributes()).kind;
    const auto [least, most] = context_.attributes().as<attr::Bounds>();
    call_.rectifies = activation == Activation::relu;
    const auto is_whole = [&](const Type& residual) {
      Ints sizes = call_.shape.narrow();
      std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
      return residual.sizes() == sizes;
    };
    return call_.adds_bias && has_terms && !least && !most &&
           (call_.rectifies || activation == Activation::none) &&
           (!call_.adds_residual || is_whole(context_.input_type(3)));
  }

  Kernel solve(Party result, Buffers x, Out y) {
    call_.result = result;
    x[result] = y;
    if (call_.shape.is_empty())
      return [&gpu = gpu_, y, bytes = call_.bytes_of(result)] { gpu.zero(y.get(), bytes); };
    context_.add_flops(call_.shape.flops());
    if (Kernel whole = library_call(call_, x)) return whole;
    const Kernel plain = library_call({call_.shape, result, call_.dtype}, {x.parties});
    if (!plain) {
      throw DeviceFailure(str("cuDNN has no deterministic engine for {}, of {}{} and {}", node_,
                              call_.dtype, list_text(call_.shape.wide()),
                              list_text(call_.shape.weights())));
    }
    return in_sequence({plain, epilogue(x, y)});
  }

  /// Empty if there is no engine, as on paper there always is.
  Kernel library_call(const ConvolutionCall& call, const Buffers& x) {
    const Engine* engine = gpu_.is_on_paper() ? nullptr : engines_.choose(call);
    if (!engine && !gpu_.is_on_paper()) return {};
    const size_t room = engines_.workspace_for(call);
    const Buffer<char> own = room > gpu_.workspace_bytes()
                                 ? context_.shared_scratch<char>(static_cast<int64_t>(room))
                                 : Buffer<char>();
    return [&gpu = gpu_, engine, x, own, cost = cost_of(call)] {
      if (std::vector<Launch>* listing = gpu.stream().listing) return listing->push_back(cost);
      engine->run({{x.parties[0].get(), x.parties[1].get(), x.parties[2].get()},
                   x.bias.get(),
                   x.residual.get(),
                   own ? own.get() : gpu.workspace()});
    };
  }

  static Launch cost_of(const ConvolutionCall& call) {
    const size_t bytes = call.bytes_of(Party::wide) + call.bytes_of(Party::weights) +
                         call.bytes_of(Party::narrow) * (call.adds_residual ? 2 : 1) +
                         (call.adds_bias ? byte_size(call.dtype, Ints{call.shape.filters}) : 0);
    return {.kernel = "cudnnBackendExecute",
            .bytes = static_cast<int64_t>(bytes),
            .kind = Launch::Kind::convolution,
            .flops = call.shape.flops(),
            .operands = call.dtype};
  }

  Kernel epilogue(const Buffers& x, Out y) {
    const Ints sizes = context_.output_sizes();
    GeneratedPass pass;
    Expr sum = pass.operand(y, sizes) + pass.operand(x.bias, {sizes.back()});
    if (x.residual) sum = sum + pass.operand(x.residual, sizes);
    return pass.kernel(gpu_, context_, call_.rectifies ? emit("Relu", {sum}) : sum, y);
  }

  const Gpu& gpu_;
  Engines& engines_;
  KernelContext& context_;
  const Node& node_;
  ConvolutionCall call_;
  Party input_, output_;  // Of the forward op.
};

}  // namespace

void add_convolution_kernels(const Kernels& kernels, const Gpu& gpu,
                             std::function<void(const std::string&)> warn) {
  const auto make = [engines = std::make_shared<Engines>(gpu, std::move(warn))](
                        const Gpu& own, KernelContext& context) -> Kernel {
    const Node& node = context.node();
    std::optional<Convolution> shape = Convolution::of(node);
    if (!shape || !node.input(0) || !node.attributes().has(kWeightsLast)) return {};
    Convolver convolver(own, *engines, context, *std::move(shape));
    return is_grad(node) ? convolver.backward() : convolver.forward();
  };
  for (const char* op :
       {"Conv", "ConvGrad", "ConvTranspose", "ConvTransposeGrad", "FusedConvolution"})
    kernels.add_real(op, make);
}

}  // namespace solder::cuda
