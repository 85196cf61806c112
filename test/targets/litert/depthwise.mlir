// RUN: opt-tool %s -p litert-tune --elide-weights | filecheck %s --check-prefixes CHECK,EXACT
// RUN: opt-tool %s -p enable-fast-math,litert-tune --elide-weights | filecheck %s --check-prefixes CHECK,FAST

!image = tensor<1x1x1x1x1x8x8x8xf32>

// By default, a 25-tap tile and seven 3- or 4-tap tiles share the bias, with alternating signs.
// CHECK-LABEL:   @large_kernel
// EXACT-COUNT-4: barracuda.sub
// EXACT-NEXT:    barracuda.add %{{.*}}, %bias
// FAST-COUNT-2:  barracuda.constant {{.*}}x8x1x1x3x7x1xf32>
// FAST:          barracuda.constant {{.*}}x8x1x1x1x7x1xf32>
// CHECK:         barracuda.relu
func.func @large_kernel(%x: !image) -> !image {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x7x7x1xf32>
  %bias = barracuda.constant dense<1.0> : tensor<1x1x1x1x1x1x1x8xf32>
  %y = barracuda.conv %x, %w, %bias strides=[1, 1] pads=[3, 3, 3, 3] groups=8 activation=relu : !image
  return %y : !image
}

// XNNPACK would pad 5 taps to 9 with zeros.
// CHECK-LABEL: @partial_microkernel
// EXACT:       barracuda.mul
// EXACT:       barracuda.constant {{.*}}x8x1x1x1x4x1xf32>
// FAST:        barracuda.conv %x, %w
func.func @partial_microkernel(%x: !image) -> !image {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x1x5x1xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[0, 2, 0, 2] groups=8 : !image
  return %y : !image
}

// CHECK-LABEL: @full_microkernel
// CHECK:       barracuda.conv %x, %w
func.func @full_microkernel(%x: !image) -> !image {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x5x5x1xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[2, 2, 2, 2] groups=8 : !image
  return %y : !image
}

// Dilated kernels and float16 weights are tiled too.
// CHECK-LABEL: @dilated_float16_kernel
// CHECK:       barracuda.constant {{.*}}x8x1x1x{{[135]}}x{{[357]}}x1xf16>
// CHECK:       barracuda.conv {{.*}} dilations=
func.func @dilated_float16_kernel(%x: !image) -> !image {
  %stored = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x7x7x1xf16>
  %w = barracuda.cast %stored : tensor<1x1x8x1x1x7x7x1xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[6, 6, 6, 6] dilations=[2, 2] groups=8 : !image
  return %y : !image
}

// Two outputs per group become two depthwise convolutions. Eight remain one convolution.
// CHECK-LABEL:   @depth_multiplier
// CHECK-COUNT-2: barracuda.conv %x, {{.*}} groups=8 : tensor<1x1x1x1x1x8x8x8xf32>
// CHECK:         barracuda.transpose
// CHECK-NOT:     barracuda.transpose
// CHECK:         return
func.func @depth_multiplier(%x: !image) -> (tensor<1x1x1x1x1x8x8x16xf32>, tensor<1x1x1x1x1x8x8x64xf32>) {
  %double = barracuda.constant dense<1.0> : tensor<1x1x16x1x1x3x3x1xf32>
  %y = barracuda.conv %x, %double strides=[1, 1] pads=[1, 1, 1, 1] groups=8 : tensor<1x1x1x1x1x8x8x16xf32>
  %eightfold = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x3x3x1xf32>
  %z = barracuda.conv %x, %eightfold strides=[1, 1] pads=[1, 1, 1, 1] groups=8 : tensor<1x1x1x1x1x8x8x64xf32>
  return %y, %z : tensor<1x1x1x1x1x8x8x16xf32>, tensor<1x1x1x1x1x8x8x64xf32>
}
