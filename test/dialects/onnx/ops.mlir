// RUN: opt-tool %s | opt-tool | filecheck %s
// RUN: opt-tool %s --print-op-generic | opt-tool | filecheck %s

// Handwritten IR: unranked results, omitted defaults, and attributes in `{...}`.
func.func @main(%x: tensor<?x2x4x4xf32>, %flag: tensor<i1>) -> tensor<*xf32> {
  // CHECK: %w = onnx.Constant dense<0.5> : tensor<3x2x1x1xf32>
  %w = onnx.Constant dense<0.5> : tensor<3x2x1x1xf32>
  %none = "onnx.NoValue"() {value} : () -> none

  // CHECK: "onnx.Conv"(%x, %w, %none) <{strides = [2 : i64, 2 : i64]}>
  %y = "onnx.Conv"(%x, %w, %none) {strides = [2, 2]} : (tensor<?x2x4x4xf32>, tensor<3x2x1x1xf32>, none) -> tensor<*xf32>

  // CHECK: "onnx.If"(%flag) ({
  // CHECK-NEXT: onnx.Yield %y : tensor<*xf32>
  %z = "onnx.If"(%flag) ({
    onnx.Yield %y : tensor<*xf32>
  }, {
    %negated = "onnx.Neg"(%y) : (tensor<*xf32>) -> tensor<*xf32>
    onnx.Yield %negated : tensor<*xf32>
  }) : (tensor<i1>) -> tensor<*xf32>

  // CHECK: onnx.Return %z
  onnx.Return %z : tensor<*xf32>
}
