// RUN: opt-tool %s -p enable-fast-math,prepare-litert --elide-weights | filecheck %s
// RUN: opt-tool %s -p prepare-litert --elide-weights | filecheck %s --check-prefix UNTUNED
// RUN: opt-tool %s -p 'enable-fast-math,prepare-litert{tune=false},prepare-litert' --elide-weights | filecheck %s --check-prefix UNTUNED

!image = tensor<1x1x1x1x1x32x32x64xf32>
!tiny = tensor<1x1x1x1x1x4x4x64xf32>

// The result has six one-row convolutions, each on a quarter of the input rows.
// CHECK-LABEL:   @large_conv
// CHECK:         barracuda.conv %x, {{.*}} strides=[4, 1] {{.*}} groups=64
// CHECK-COUNT-6: barracuda.constant {{.*}}x64x1x1x1x3x64xf32>
// CHECK:         barracuda.concat {{.*}} axis=W : tensor<1x1x1x1x1x8x128x64xf32>
// UNTUNED-NOT:     groups
func.func @large_conv(%x: !image) -> !image {
  %w = barracuda.constant dense<0.1> : tensor<1x1x64x1x1x3x3x64xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[1, 1, 1, 1] : !image
  return %y : !image
}

// No rewrite: unit weights give exact sums, and on a small image the larger weights cost more.
// CHECK-LABEL: @conv_is_unchanged
// CHECK-NOT:   groups
func.func @conv_is_unchanged(%mask: !image, %x: !tiny) -> (!image, !tiny) {
  %ones = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x3x3x64xf32>
  %w = barracuda.constant dense<0.1> : tensor<1x1x64x1x1x3x3x64xf32>
  %count = barracuda.conv %mask, %ones strides=[1, 1] pads=[1, 1, 1, 1] : !image
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[1, 1, 1, 1] : !tiny
  return %count, %y : !image, !tiny
}

!small = tensor<1x1x1x1x1x16x32x64xf32>
// The size budget allows one rewrite, which is applied to the layer with more pixels.
// CHECK-LABEL: @size_budget
// CHECK:       barracuda.conv %few, %w strides=[1, 1] pads=[1, 1, 1, 1]
// CHECK:       barracuda.conv %many, {{.*}} groups=64
func.func @size_budget(%few: !small, %many: !image) -> (!small, !image) {
  %w = barracuda.constant dense<0.1> : tensor<1x1x64x1x1x3x3x64xf32>
  %y = barracuda.conv %few, %w strides=[1, 1] pads=[1, 1, 1, 1] : !small
  %z = barracuda.conv %many, %w strides=[1, 1] pads=[1, 1, 1, 1] : !image
  return %y, %z : !small, !image
}

!wide = tensor<1x1x1x1x1x32x32x256xf32>
// Six products would exceed the size budget, so four products give two rows.
// CHECK-LABEL:   @small_tiles
// CHECK:         barracuda.conv %x, {{.*}} strides=[2, 1] {{.*}} groups=256
// CHECK-COUNT-4: barracuda.constant {{.*}}x256x1x1x1x3x256xf32>
// CHECK-NOT:     barracuda.constant
// CHECK:         return
func.func @small_tiles(%x: !wide) -> !wide {
  %w = barracuda.constant dense<0.1> : tensor<1x1x256x1x1x3x3x256xf32>
  %y = barracuda.conv %x, %w strides=[1, 1] pads=[1, 1, 1, 1] : !wide
  return %y : !wide
}
