// The schemas by which nodes are checked and their types inferred on loading.
#include <onnx/defs/schema.h>
#include <onnx/defs/shape_inference.h>

#include "proto.h"

namespace solder::proto {
namespace {

onnx::OpSchema schema_of_anything() {
  onnx::OpSchema schema;
  schema.Input(0, "inputs", "", "T", onnx::OpSchema::Variadic, false, 0)
      .Output(0, "outputs", "", "T", onnx::OpSchema::Variadic, false, 0)
      .TypeConstraint("T", onnx::OpSchema::all_tensor_types(), "")
      .AllowUncheckedAttributes()
      .Finalize();
  return schema;
}

class ReadableSchemas : public onnx::ISchemaRegistry {
 public:
  ReadableSchemas() {
    like_input_.TypeAndShapeInferenceFunction(onnx::propagateShapeAndTypeFromFirstInput);
  }

  const onnx::OpSchema* GetSchema(const std::string& op, int opset,
                                  const std::string& domain) const override {
    const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(op, opset, domain);
    if (schema || !domain.empty()) return schema;
    const onnx::OpSchema* later = onnx::OpSchemaRegistry::Schema(op, domain);
    // ONNX Runtime has these in every opset. ONNX adopted the first two as they were.
    if (op == "LayerNormalization" || op == "ThresholdedRelu") return later;
    if (op == "SimplifiedLayerNormalization" || op == "MeanVarianceNormalization")
      return &like_input_;
    return later ? nullptr : &anything_;
  }

 private:
  onnx::OpSchema anything_ = schema_of_anything();
  onnx::OpSchema like_input_ = anything_;
};

}  // namespace

const onnx::ISchemaRegistry& readable_schemas() {
  static const ReadableSchemas kSchemas;
  return kSchemas;
}

}  // namespace solder::proto
