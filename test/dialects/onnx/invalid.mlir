// RUN: opt-tool %s --split-input-file --verify-diagnostics --pass infer-shapes

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{requires at least 2 operands, got 1}}
  %y = "onnx.Add"(%x) : (tensor<2xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @f(%x: tensor<2xf32>, %n: tensor<2xi64>) {
  // expected-error @+1 {{operand 'B' has type tensor(int64), expected tensor(float)}}
  %y = "onnx.Add"(%x, %n) : (tensor<2xf32>, tensor<2xi64>) -> tensor<*xf32>
  return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{did you mean 'axis'?}}
  %y = "onnx.Softmax"(%x) {axes = 0} : (tensor<2xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{requires attribute 'axis'}}
  %y = "onnx.Concat"(%x, %x) : (tensor<2xf32>, tensor<2xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{perm [0, 0] is not a permutation of 2 axes}}
  %y = "onnx.Transpose"(%x) {perm = [0, 0]} : (tensor<2x3xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @f(%x: tensor<1x3x4x4xf32>, %w: tensor<8x2x1x1xf32>) {
  // expected-error @+1 {{input has 3 channels, but the weights require 2}}
  %y = "onnx.Conv"(%x, %w) : (tensor<1x3x4x4xf32>, tensor<8x2x1x1xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{result type is tensor<2x3xf32>, expected tensor<3x2xf32>}}
  %y = "onnx.Transpose"(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}
