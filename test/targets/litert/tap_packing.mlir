// RUN: opt-tool %s -p litert-tune --elide-weights | filecheck %s

!features = tensor<1x1x1x1x1x32x32x64xf32>
// The nine taps become the outputs of a dense layer.
// CHECK-LABEL:   @two_outputs
// CHECK:         barracuda.dense %x, {{.*}} : tensor<1x1x1x1x1x32x32x18xf32>
// CHECK-COUNT-6: barracuda.slice
// CHECK-NOT:     barracuda.conv
func.func @two_outputs(%x: !features) -> tensor<1x1x1x1x1x32x32x2xf32> {
  %w = barracuda.constant dense<1.0> : tensor<1x1x2x1x1x3x3x64xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[1, 1, 1, 1] : tensor<1x1x1x1x1x32x32x2xf32>
  return %y : tensor<1x1x1x1x1x32x32x2xf32>
}

// With one output, the taps are the rows of the product, so that its slices are contiguous.
// CHECK-LABEL: @one_output
// CHECK:       barracuda.matmul {{.*}} : tensor<1x1x1x1x1x1x9x1024xf32>
// CHECK-NOT:   barracuda.conv
func.func @one_output(%x: !features) -> tensor<1x1x1x1x1x32x32x1xf32> {
  %w = barracuda.constant dense<1.0> : tensor<1x1x1x1x1x3x3x64xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[1, 1, 1, 1] : tensor<1x1x1x1x1x32x32x1xf32>
  return %y : tensor<1x1x1x1x1x32x32x1xf32>
}

// No rewrite with a stride along H, or with infinite weights.
// CHECK-LABEL:   @taps_are_not_packed
// CHECK-COUNT-2: barracuda.conv %x
func.func @taps_are_not_packed(%x: !features) -> (tensor<1x1x1x1x1x16x32x1xf32>, tensor<1x1x1x1x1x32x32x1xf32>) {
  %w = barracuda.constant dense<1.0> : tensor<1x1x1x1x1x3x3x64xf32>
  %infinite = barracuda.constant dense<0x7F800000> : tensor<1x1x1x1x1x3x3x64xf32>
  %y = barracuda.conv %x, %w strides=[2, 1] pads=[1, 1, 1, 1] : tensor<1x1x1x1x1x16x32x1xf32>
  %z = barracuda.conv %x, %infinite strides=[1, 1] pads=[1, 1, 1, 1] : tensor<1x1x1x1x1x32x32x1xf32>
  return %y, %z : tensor<1x1x1x1x1x16x32x1xf32>, tensor<1x1x1x1x1x32x32x1xf32>
}

!signal = tensor<1x1x1x1x1x1x4096x1xf32>
// The samples of one stride become channels, unless the stride and the kernel size are coprime.
// CHECK-LABEL: @filter_bank
// CHECK:       barracuda.reshape %x : tensor<1x1x1x1x1x1x128x32xf32>
// CHECK:       barracuda.conv {{.*}} strides=[1, 1]
// CHECK:       barracuda.conv %x, {{.*}} strides=[31]
func.func @filter_bank(%x: !signal) -> (tensor<1x1x1x1x1x1x127x32xf32>, tensor<1x1x1x1x1x1x131x32xf32>) {
  %w = barracuda.constant dense<1.0> : tensor<1x1x32x1x1x1x64x1xf32>
  %y = barracuda.conv %x, %w strides=[32] : tensor<1x1x1x1x1x1x127x32xf32>
  %w2 = barracuda.constant dense<2.0> : tensor<1x1x32x1x1x1x64x1xf32>
  %z = barracuda.conv %x, %w2 strides=[31] : tensor<1x1x1x1x1x1x131x32xf32>
  return %y, %z : tensor<1x1x1x1x1x1x127x32xf32>, tensor<1x1x1x1x1x1x131x32xf32>
}
