// RUN: opt-tool %s --pass infer-shapes --split-input-file --verify-diagnostics | filecheck %s

// Dimensions propagate through Shape, so the -1 is resolved although the batch is dynamic.
// CHECK: func.func @main_graph({{.*}}) -> tensor<?x12xf32>
func.func @main_graph(%x: tensor<?x3x4xf32>) -> tensor<*xf32> {
  %rest = onnx.Constant dense<-1> : tensor<1xi64>
  %batch = "onnx.Shape"(%x) {end = 1 : si64} : (tensor<?x3x4xf32>) -> tensor<*xi64>
  %target = "onnx.Concat"(%batch, %rest) {axis = 0 : si64} : (tensor<*xi64>, tensor<1xi64>) -> tensor<*xi64>
  %y = "onnx.Reshape"(%x, %target) : (tensor<?x3x4xf32>, tensor<*xi64>) -> tensor<*xf32>
  onnx.Return %y : tensor<*xf32>
}

// -----

// A dynamic dimension may be 1, so the squeezed axes are unknown.
// CHECK: "onnx.Squeeze"{{.*}} -> tensor<*xf32>
func.func @main_graph(%x: tensor<?x1xf32>) -> tensor<*xf32> {
  %y = "onnx.Squeeze"(%x) : (tensor<?x1xf32>) -> tensor<*xf32>
  onnx.Return %y : tensor<*xf32>
}

// -----

func.func @main_graph(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  // expected-error @below {{result type is tensor<2x3xf32>, expected tensor<3x2xf32>}}
  %y = "onnx.Transpose"(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  onnx.Return %y : tensor<2x3xf32>
}
