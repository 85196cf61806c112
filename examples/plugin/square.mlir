// RUN: opt-tool %s --pass square-by-multiplying --check | filecheck %s

// CHECK:      %square = "onnx.Mul"(%x, %x)
// CHECK-NEXT: %cube = "onnx.Pow"(%square, %three)
func.func @main_graph(%x: tensor<4xf32>) -> tensor<4xf32> {
  %two = onnx.Constant dense<2.0> : tensor<f32>
  %three = onnx.Constant dense<3.0> : tensor<f32>
  %square = "onnx.Pow"(%x, %two) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %cube = "onnx.Pow"(%square, %three) : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  onnx.Return %cube : tensor<4xf32>
}
