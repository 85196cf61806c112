// RUN: opt-tool %s -p litert-tune --elide-weights | filecheck %s --check-prefixes CHECK,EXACT
// RUN: opt-tool %s -p enable-fast-math,litert-tune --elide-weights | filecheck %s --check-prefixes CHECK,FAST

!image = tensor<1x1x1x1x1x8x8x8xf32>
!large = tensor<1x1x1x1x1x16x16x8xf32>

// A kernel that is one pixel wide shares no inputs with adjacent pixels.
// CHECK-LABEL: @few_output_channels
// EXACT:      barracuda.conv %x, %w strides=[1, 1]
// FAST:       barracuda.conv {{.*}} strides=[1, 2] {{.*}} : tensor<1x1x1x1x1x8x4x4xf32>
// FAST-NEXT:  barracuda.reshape
// CHECK-NEXT: barracuda.conv {{.*}} strides=[1, 1]
func.func @few_output_channels(%x: !image) -> tensor<1x1x1x1x1x8x8x2xf32> {
  %w = barracuda.constant dense<1.0> : tensor<1x1x2x1x1x3x3x8xf32>
  %point = barracuda.constant dense<1.0> : tensor<1x1x2x1x1x1x1x2xf32>
  %a = barracuda.conv %x, %w strides=[1, 1] pads=[1, 1, 1, 1] : tensor<1x1x1x1x1x8x8x2xf32>
  %y = barracuda.conv %a, %point strides=[1, 1] : tensor<1x1x1x1x1x8x8x2xf32>
  return %y : tensor<1x1x1x1x1x8x8x2xf32>
}

// Summed taps enlarge the kernel, and the image is too small for a dense layer per tap.
// CHECK-LABEL: @conv_after_upsampling
// EXACT:      barracuda.conv %{{[0-9]+}}, %w
// FAST-NOT:   barracuda.resize
// FAST:       barracuda.constant {{.*}}x16x1x1x2x2x8xf32>
// FAST:       barracuda.concat {{.*}} axis=W
// CHECK:      barracuda.resize {{.*}} mode=linear
func.func @conv_after_upsampling(%x: !image) -> (!large, !large) {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x3x3x8xf32>
  %copies = barracuda.resize %x scales=[2.0, 2.0] : !large
  %y = barracuda.conv %copies, %w strides=[1, 1] pads=[1, 1, 1, 1] : !large
  %blends = barracuda.resize %x scales=[2.0, 2.0] mode=linear : !large
  %z = barracuda.conv %blends, %w strides=[1, 1] pads=[1, 1, 1, 1] : !large
  return %y, %z : !large, !large
}

!deep = tensor<1x1x1x1x1x16x16x64xf32>
!deep_upsampled = tensor<1x1x1x1x1x32x32x64xf32>
// CHECK-LABEL:   @dense_per_tap
// CHECK-NOT:     barracuda.resize
// EXACT-COUNT-9: barracuda.dense {{.*}} : tensor<1x1x1x1x1x18x18x64xf32>
// FAST-NOT:      barracuda.dense
// CHECK:         return
func.func @dense_per_tap(%x: !deep) -> !deep_upsampled {
  %w = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x3x3x64xf32>
  %copies = barracuda.resize %x scales=[2.0, 2.0] : !deep_upsampled
  %y = barracuda.conv %copies, %w strides=[1, 1] pads=[1, 1, 1, 1] : !deep_upsampled
  return %y : !deep_upsampled
}

!half = tensor<1x1x1x1x1x8x16x8xf32>
// Two slices of the same rows do not cover the image. Rewriting one user of %w copies it.
// CHECK-LABEL: @stacked_rows
// FAST:  barracuda.conv {{.*}} strides=[2, 1]
// EXACT: barracuda.conv %both, %w strides=[1, 1]
// CHECK: barracuda.concat
func.func @stacked_rows(%x: !large) -> (!half, !half) {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x1x1x16xf32>
  %even = barracuda.slice %x axes=H starts=[0] ends=[16] steps=[2] : !half
  %odd = barracuda.slice %x axes=H starts=[1] ends=[16] steps=[2] : !half
  %both = barracuda.concat %odd, %even axis=C : tensor<1x1x1x1x1x8x16x16xf32>
  %y = barracuda.conv %both, %w strides=[1, 1] : !half
  %twice = barracuda.concat %odd, %odd axis=C : tensor<1x1x1x1x1x8x16x16xf32>
  %z = barracuda.conv %twice, %w strides=[1, 1] : !half
  return %y, %z : !half, !half
}

// CHECK-LABEL: @space_to_depth
// CHECK-NOT: barracuda.space_to_depth
// CHECK:     barracuda.conv %x, {{.*}} strides=[2, 2]
func.func @space_to_depth(%x: !large) -> !image {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x1x1x32xf32>
  %blocks = barracuda.space_to_depth %x block=2 : tensor<1x1x1x1x1x8x8x32xf32>
  %y = barracuda.conv %blocks, %w strides=[1, 1] : !image
  return %y : !image
}

// Each pixel of the stride is a convolution. Fast math pads the kernel to 4 columns, and merges the
// two columns of the stride in the channels. A dilated one is unchanged.
// CHECK-LABEL: @transposed_conv
// EXACT:      barracuda.constant {{.*}}x8x1x1x1x2x8xf32>
// EXACT:      barracuda.constant {{.*}}x8x1x1x1x1x8xf32>
// EXACT:      barracuda.concat {{.*}} axis=C
// EXACT:      barracuda.concat {{.*}} axis=C
// FAST-COUNT-2: barracuda.constant {{.*}}x16x1x1x1x2x8xf32>
// CHECK:      barracuda.concat {{.*}} axis=W : tensor<1x1x1x1x1x8x32x8xf32>
// CHECK-NEXT: barracuda.reshape
// CHECK-NEXT: barracuda.conv_transpose {{.*}} dilations=[2, 2]
func.func @transposed_conv(%x: !image) -> (!large, tensor<1x1x1x1x1x17x17x8xf32>) {
  %odd = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x2x3x8xf32>
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x2x2x8xf32>
  %y = barracuda.conv_transpose %x, %odd strides=[2, 2] pads=[0, 0, 0, 1] : !large
  %z = barracuda.conv_transpose %x, %w strides=[2, 2] dilations=[2, 2] : tensor<1x1x1x1x1x17x17x8xf32>
  return %y, %z : !large, tensor<1x1x1x1x1x17x17x8xf32>
}

// The third row and column of the stride have no taps.
// CHECK-LABEL: @stride_above_kernel
// EXACT:    barracuda.conv_transpose
// FAST-NOT: barracuda.conv_transpose
// CHECK:    return
func.func @stride_above_kernel(%x: !image) -> tensor<1x1x1x1x1x23x23x8xf32> {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x2x2x8xf32>
  %y = barracuda.conv_transpose %x, %w strides=[3, 3] : tensor<1x1x1x1x1x23x23x8xf32>
  return %y : tensor<1x1x1x1x1x23x23x8xf32>
}

!wide = tensor<1x1x1x1x1x8x8x64xf32>
!upsampled = tensor<1x1x1x1x1x16x16x64xf32>
// The upsampled input is mapped before the resize, by one composed layer.
// CHECK-LABEL: @pointwise_conv
// CHECK:      %[[SMALL:.*]] = barracuda.dense %x, {{.*}} : tensor<1x1x1x1x1x8x8x8xf32>
// CHECK-NEXT: %[[UP:.*]] = barracuda.resize %[[SMALL]]
// CHECK:      %[[REST:.*]] = barracuda.dense %skip,
// CHECK-NEXT: barracuda.add %[[UP]], %[[REST]]
// CHECK-NEXT: barracuda.relu
func.func @pointwise_conv(%x: !image, %skip: !large) -> !large {
  %widen = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x1x1x8xf32>
  %mix = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x1x1x72xf32>
  %a = barracuda.dense %x, %widen : !wide
  %up = barracuda.resize %a scales=[2.0, 2.0] mode=linear : !upsampled
  %both = barracuda.concat %up, %skip axis=C : tensor<1x1x1x1x1x16x16x72xf32>
  %y = barracuda.conv %both, %mix strides=[1, 1] activation=relu : !large
  return %y : !large
}

// An activation prevents composing two layers, and a resize with another user is not moved.
// CHECK-LABEL: @pointwise_unchanged
// CHECK:      barracuda.dense {{.*}} activation=relu
// CHECK-NEXT: barracuda.dense
// CHECK-NEXT: barracuda.resize
// CHECK-NEXT: barracuda.dense
func.func @pointwise_unchanged(%x: !image, %z: !wide) -> (!image, !upsampled, !large) {
  %widen = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x1x1x8xf32>
  %narrow = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x1x1x64xf32>
  %a = barracuda.dense %x, %widen activation=relu : !wide
  %b = barracuda.dense %a, %narrow : !image
  %up = barracuda.resize %z scales=[2.0, 2.0] : !upsampled
  %y = barracuda.dense %up, %narrow : !large
  return %b, %up, %y : !image, !upsampled, !large
}

// CHECK-LABEL: @grouped_conv
// EXACT: barracuda.conv %x, %fours {{.*}} groups=16 :
// FAST:  barracuda.conv %x, {{.*}} groups=4 :
// EXACT: barracuda.mul %x
// FAST:  barracuda.conv %x, %{{.*}} groups=64 :
func.func @grouped_conv(%x: !wide) -> (!wide, !wide) {
  %fours = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x1x1x4xf32>
  %ones = barracuda.constant dense<1.0> : tensor<1x1x64x1x1x1x1x1xf32>
  %y = barracuda.conv %x, %fours strides=[1, 1] groups=16 : !wide
  %z = barracuda.conv %x, %ones strides=[1, 1] groups=64 : !wide
  return %y, %z : !wide, !wide
}

!pooled = tensor<1x1x1x1x1x4x4x8xf32>
// With count_include_pad, the padding would scale the bias.
// CHECK-LABEL: @pointwise_conv_with_avg_pool
// CHECK:      barracuda.avg_pool %x
// CHECK:      barracuda.dense {{.*}} : tensor<1x1x1x1x1x4x4x8xf32>
// CHECK:      barracuda.dense %x, %w2
// CHECK-NEXT: barracuda.avg_pool
func.func @pointwise_conv_with_avg_pool(%x: !image) -> (!pooled, !pooled) {
  %w = barracuda.constant dense<1.0> : tensor<1x1x8x1x1x1x1x8xf32>
  %bias = barracuda.constant dense<1.0> : tensor<1x1x1x1x1x1x1x8xf32>
  %a = barracuda.dense %x, %w, %bias : !image
  %y = barracuda.avg_pool %a kernel=[2, 2] strides=[2, 2] : !pooled
  %w2 = barracuda.constant dense<2.0> : tensor<1x1x8x1x1x1x1x8xf32>
  %bias2 = barracuda.constant dense<2.0> : tensor<1x1x1x1x1x1x1x8xf32>
  %b = barracuda.dense %x, %w2, %bias2 : !image
  %z = barracuda.avg_pool %b kernel=[3, 3] strides=[2, 2] pads=[1, 1, 0, 0] count_include_pad=true : !pooled
  return %y, %z : !pooled, !pooled
}
