// RUN: opt-tool %s --pass validate-nhwc --split-input-file --verify-diagnostics
// RUN: not opt-tool %s --pass 'validate-nhwc{strict=true}' --split-input-file 2>&1 | filecheck %s

// CHECK: error: node 'det' (onnx.Det): has no layer
func.func @main_graph(%x: tensor<1x1x1x1x1x1x2x2xf32>) -> (tensor<1x1x1x1x1x1x2x2xf32>, tensor<f32>) {
  %y = barracuda.relu %x : tensor<1x1x1x1x1x1x2x2xf32>
  %m = onnx.Constant dense<1.0> : tensor<2x2xf32>
  // expected-warning @below {{has no layer, so it stays an onnx op}}
  %d = "onnx.Det"(%m) : (tensor<2x2xf32>) -> tensor<f32> loc("det")
  onnx.Return %y, %d : tensor<1x1x1x1x1x1x2x2xf32>, tensor<f32>
}

// -----

func.func @main_graph(%x: tensor<2xf32>, %z: tensor<2xf32>)
    -> (tensor<2xf32> {onnx.name = "y"}, tensor<2xf32> {onnx.name = "y"}) {
  // expected-error @below {{two different outputs are named 'y'}}
  onnx.Return %x, %z : tensor<2xf32>, tensor<2xf32>
}

// -----

// expected-warning {{function 'main_graph' has no outputs}}
func.func @main_graph() {
  onnx.Return
}
