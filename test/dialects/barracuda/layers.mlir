// RUN: opt-tool %s | opt-tool | filecheck %s
// RUN: opt-tool %s --print-op-generic | opt-tool | filecheck %s

func.func @main(%x: tensor<1x1x1x1x1x8x8x4xf32>, %w: tensor<1x1x8x1x1x3x3x2xf32>, %n: tensor<1x1x1x1x1x1x1x1xi64>) {
  // Parameters print in a fixed order, and default values are omitted.
  // CHECK: %conv = barracuda.conv %x, %w activation=relu strides=[2, 2] pads=[1, 1, 1, 1] groups=2 : tensor<1x1x1x1x1x4x4x8xf32>
  %conv = barracuda.conv %x, %w groups=2 pads=[1, 1, 1, 1] strides=[2, 2] activation=relu auto_pad=NOTSET : tensor<1x1x1x1x1x4x4x8xf32>

  // CHECK-NEXT: barracuda.avg_pool %x strides=[3, 3] kernel=[3, 3] ceil_mode=true : tensor<1x1x1x1x1x3x3x4xf32>
  %pool = barracuda.avg_pool %x kernel=[3, 3] strides=[3, 3] ceil_mode=true : tensor<1x1x1x1x1x3x3x4xf32>

  // Slots are named by their letters.
  // CHECK-NEXT: barracuda.transpose %x perm=SRNTDCHW : tensor<1x1x1x1x1x4x8x8xf32>
  %transposed = barracuda.transpose %x perm=SRNTDCHW : tensor<1x1x1x1x1x4x8x8xf32>
  // CHECK-NEXT: barracuda.reduce_max %x axes=HC : tensor<1x1x1x1x1x1x8x1xf32>
  %maximum = barracuda.reduce_max %x axes=HC : tensor<1x1x1x1x1x1x8x1xf32>
  // CHECK-NEXT: barracuda.top_k %x axis=C k=[2] : tensor<1x1x1x1x1x8x8x2xf32>, tensor<1x1x1x1x1x8x8x2xi64>
  %values, %indices = barracuda.top_k %x axis=C k=[2] : tensor<1x1x1x1x1x8x8x2xf32>, tensor<1x1x1x1x1x8x8x2xi64>

  // A `?` refers to a trailing scalar operand.
  // CHECK-NEXT: barracuda.slice %x, %n axes=W starts=[1] ends=[?] : tensor<1x1x1x1x1x8x?x4xf32>
  %slice = barracuda.slice %x, %n axes=W starts=[1] ends=[?] : tensor<1x1x1x1x1x8x?x4xf32>

  // CHECK-NEXT: barracuda.leaky_relu %x alpha=0.1 :
  %leaky = barracuda.leaky_relu %x alpha=0.1 : tensor<1x1x1x1x1x8x8x4xf32>
  // CHECK-NEXT: barracuda.to_onnx %x slots=HWC : tensor<8x8x4xf32>
  %rank3 = barracuda.to_onnx %x slots=HWC : tensor<8x8x4xf32>
  return
}
