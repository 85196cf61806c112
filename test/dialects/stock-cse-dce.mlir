// RUN: xdsl-opt %s -p cse,dce | filecheck %s

// xDSL's `cse` and `dce` passes work on both dialects through their memory effect traits.

// Equal constants and ops merge, and unused ops are erased. 0.0 and -0.0 are different constants.
// CHECK-LABEL: @onnx_pure
// CHECK-NEXT: %a = onnx.Constant dense<0.0>
// CHECK-NEXT: %negative = onnx.Constant dense<-0.0>
// CHECK-NEXT: %y = "onnx.Add"(%x, %a)
// CHECK-NEXT: return %y, %y, %negative
func.func @onnx_pure(%x: tensor<f32>) -> (tensor<f32>, tensor<f32>, tensor<f32>) {
  %a = onnx.Constant dense<0.0> : tensor<f32>
  %b = onnx.Constant dense<0.0> : tensor<f32>
  %negative = onnx.Constant dense<-0.0> : tensor<f32>
  %y = "onnx.Add"(%x, %a) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %z = "onnx.Add"(%x, %b) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %unused = "onnx.Neg"(%x) : (tensor<f32>) -> tensor<f32>
  return %y, %z, %negative : tensor<f32>, tensor<f32>, tensor<f32>
}

// An op in a region merges with a dominating op, and an unused If is erased.
// CHECK-LABEL: @onnx_regions
// CHECK-NEXT: %outer = "onnx.Neg"(%x)
// CHECK-NEXT: %y = "onnx.If"(%condition)
// CHECK-NEXT: onnx.Yield %outer
// CHECK-NEXT: }, {
// CHECK-NEXT: onnx.Yield %x
// CHECK-NEXT: })
// CHECK-NEXT: return %outer, %y
func.func @onnx_regions(%x: tensor<f32>, %condition: tensor<i1>) -> (tensor<f32>, tensor<f32>) {
  %outer = "onnx.Neg"(%x) : (tensor<f32>) -> tensor<f32>
  %y = "onnx.If"(%condition) ({
    %inner = "onnx.Neg"(%x) : (tensor<f32>) -> tensor<f32>
    onnx.Yield %inner : tensor<f32>
  }, {
    onnx.Yield %x : tensor<f32>
  }) : (tensor<i1>) -> tensor<f32>
  %unused = "onnx.If"(%condition) ({
    onnx.Yield %x : tensor<f32>
  }, {
    onnx.Yield %outer : tensor<f32>
  }) : (tensor<i1>) -> tensor<f32>
  return %outer, %y : tensor<f32>, tensor<f32>
}

// Random ops do not merge, and neither do regions that contain them.
// CHECK-LABEL: @onnx_random
// CHECK: return %a, %b, %c, %d
func.func @onnx_random(%x: tensor<f32>, %condition: tensor<i1>) -> (tensor<f32>, tensor<f32>, tensor<f32>, tensor<f32>) {
  %a = "onnx.RandomUniformLike"(%x) : (tensor<f32>) -> tensor<f32>
  %b = "onnx.RandomUniformLike"(%x) : (tensor<f32>) -> tensor<f32>
  %c = "onnx.If"(%condition) ({
    %sample = "onnx.RandomNormalLike"(%x) : (tensor<f32>) -> tensor<f32>
    onnx.Yield %sample : tensor<f32>
  }, {
    onnx.Yield %x : tensor<f32>
  }) : (tensor<i1>) -> tensor<f32>
  %d = "onnx.If"(%condition) ({
    %sample = "onnx.RandomNormalLike"(%x) : (tensor<f32>) -> tensor<f32>
    onnx.Yield %sample : tensor<f32>
  }, {
    onnx.Yield %x : tensor<f32>
  }) : (tensor<i1>) -> tensor<f32>
  return %a, %b, %c, %d : tensor<f32>, tensor<f32>, tensor<f32>, tensor<f32>
}

!t = tensor<1x1x1x1x1x1x2x2xf32>

// Layers merge only if their parameters are equal.
// CHECK-LABEL: @barracuda_pure
// CHECK-NEXT: %a = barracuda.constant
// CHECK-NEXT: %y = barracuda.softmax %a axis=C
// CHECK-NEXT: %w = barracuda.softmax %a axis=W
// CHECK-NEXT: return %y, %y, %w
func.func @barracuda_pure() -> (!t, !t, !t) {
  %a = barracuda.constant dense<1.0> : !t
  %b = barracuda.constant dense<1.0> : !t
  %y = barracuda.softmax %a axis=C : !t
  %z = barracuda.softmax %b axis=C : !t
  %w = barracuda.softmax %b axis=W : !t
  %unused = barracuda.relu %a : !t
  return %y, %z, %w : !t, !t, !t
}

// CHECK-LABEL: @barracuda_random
// CHECK: return %a, %b
func.func @barracuda_random(%x: !t) -> (!t, !t) {
  %a = barracuda.random_uniform_like %x slots=[WC, WC] : !t
  %b = barracuda.random_uniform_like %x slots=[WC, WC] : !t
  return %a, %b : !t, !t
}
